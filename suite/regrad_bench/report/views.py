"""Records as the report's tables and figures take them."""

from collections.abc import Sequence
from dataclasses import replace

from regrad_bench.records import Record


def as_shown(records: Sequence[Record]) -> list[Record]:
    """Each cell under the method that ran in it."""
    return [replace(r, cell=replace(r.cell, method=r.cell.shown_method)) for r in records]
