"""The suite behind the `regrad` command. Importing it loads neither torch nor pandas."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["load_run"]


def load_run(folder: str | PathLike[str]) -> "pd.DataFrame":
    """A row for each record of the run, with the columns of `summary.csv` at full precision."""
    from regrad_bench.records import read_records
    from regrad_bench.report.summary import summary_table

    return summary_table(read_records(folder))
