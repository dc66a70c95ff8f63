"""`regrad report`."""

from pathlib import Path

import click

from regrad_bench.records import read_records
from regrad_bench.report import EXPORTS, write_report
from regrad_bench.report.rule_labels import read_labels, with_labels, write_labels

label_option = click.option(
    "--label",
    "labels",
    nargs=2,
    metavar="RULE TEXT",
    multiple=True,
    help="Call a rule TEXT in this run's tables and figures, from now on. Repeatable.",
)


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option(
    "--export",
    "exports",
    type=click.Choice(EXPORTS, case_sensitive=False),
    multiple=True,
    help="Also write the figures as PDF or SVG, or the tables as LaTeX. Repeatable.",
)
@label_option
def report(folder: Path, exports: tuple[str, ...], labels: tuple[tuple[str, str], ...]) -> None:
    """Redraw a run's tables and figures from its records."""
    if labels:
        rules = [record.cell.rule for record in read_records(folder)]
        write_labels(folder, with_labels(read_labels(folder), labels, rules))
    written = write_report(folder, exports)
    shown = Path(click.format_filename(folder))
    click.echo(f"Report: {shown / 'report.md'}\nTo send: {shown / 'report.html'}")
    names = [path.name for path in written if path.suffix in (".pdf", ".svg", ".tex")]
    if exports or names:
        click.echo(f"Exported beside it: {', '.join(names) or 'nothing, for want of results'}")
