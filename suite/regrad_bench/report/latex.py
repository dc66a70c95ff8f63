"""The report's tables for a paper: a booktabs `tabular` each, to `\\input`."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from regrad_bench.records import Record
from regrad_bench.report.overview import common_settings
from regrad_bench.report.tables import Table, tables

FILES = re.compile(r"(results|failures|pruning|transfer|time_to_accuracy_\d+)\.tex")
# The \\ that ends a row would take a [ or * at the start of the next one as its own argument.
ROW_START = re.compile(r"^ (?=[\[*])", re.MULTILINE)


def render_latex(records: Sequence[Record]) -> dict[str, str]:
    """Each table by its file name."""
    common = common_settings(records)
    return {f"{table.name}.tex": _tabular(table, common) for table in tables(records)}


def _tabular(table: Table, common: str) -> str:
    body = tabulate(
        table.rows,
        table.columns,
        tablefmt="latex_booktabs",
        disable_numparse=True,
        colalign=["right" if numeric else "left" for numeric in table.numeric],
    )
    for_the_caption = [f"% {line}" for line in (table.title, common, table.note) if line]
    # Even in a comment, TeX may read ^^M as the end of the line.
    comments = "\n".join(for_the_caption).replace("^^", "^ ^ ")
    return f"{comments}\n{ROW_START.sub(' {}', body)}\n"
