"""Labelled images, by name or by path."""

from regrad_bench.data.loading import DataSource
from regrad_bench.data.sources import DEFAULT_DATA, data_names, load_data, resolve_data
from regrad_bench.data.splits import Data, Split

__all__ = ["DEFAULT_DATA", "Data", "DataSource", "Split", "data_names", "load_data", "resolve_data"]
