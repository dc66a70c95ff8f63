"""`regrad report`."""

from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
def report(folder: Path) -> None:
    """Redraw a run's tables and figures from its records."""
    from regrad_bench.report import write_report

    write_report(folder)
    click.echo(f"Report: {folder / 'report.md'}")
