"""The suite behind the `regrad` command. Importing it loads neither torch nor pandas."""

from os import PathLike
from typing import TYPE_CHECKING

from regrad_bench.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Task", "load_run"]


def load_run(folder: str | PathLike[str]) -> "pd.DataFrame":
    """Load a run as a table.

    Args:
        folder: A run's folder, which holds `records.jsonl`.

    Returns:
        A row for each record, with the columns of `summary.csv` at full precision. What was not
        measured is missing, and a column has the same dtype in every run.

    Raises:
        regrad_bench.errors.UserError: The folder holds no `records.jsonl`, a line of it is not a
            record, or it is in a format that this version does not read.

    Examples:
        >>> import regrad_bench
        >>> from regrad_bench.cli import main
        >>> command = "bench --model mlp:width=8 --method hooks --measure memory --out run"
        >>> main(command.split(), standalone_mode=False)  # doctest: +ELLIPSIS
        Records go to run ...
        >>> run = regrad_bench.load_run("run")
        >>> run[["model", "rule", "status"]]
                 model            rule status
        0  mlp:width=8  topk:keep=0.05     ok
    """
    from regrad_bench.core.paths import typed_path
    from regrad_bench.records import read_records
    from regrad_bench.report.rule_labels import labelled, read_labels
    from regrad_bench.report.summary import summary_table

    return summary_table(labelled(read_records(folder), read_labels(typed_path(folder))))
