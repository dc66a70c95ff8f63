"""A run's summary, report and figures, made from its records alone."""

from pathlib import Path

from regrad_bench.records import read_records
from regrad_bench.report.figures import write_figures
from regrad_bench.report.markdown import render_markdown
from regrad_bench.report.summary import write_summary

__all__ = ["write_report"]


def write_report(folder: Path) -> None:
    """Write `summary.csv`, `report.md` and the PNG figures beside the run's records."""
    records = read_records(folder)
    write_summary(records, folder / "summary.csv")
    figures = write_figures(records, folder)
    (folder / "report.md").write_text(render_markdown(records, figures), encoding="utf-8")
