"""`regrad report`."""

from pathlib import Path

import click

from regrad_bench.report import EXPORTS, write_report


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option(
    "--export",
    "exports",
    type=click.Choice(EXPORTS, case_sensitive=False),
    multiple=True,
    help="Also write the figures as PDF or SVG, or the tables as LaTeX. Repeatable.",
)
def report(folder: Path, exports: tuple[str, ...]) -> None:
    """Redraw a run's tables and figures from its records."""
    written = write_report(folder, exports)
    shown = Path(click.format_filename(folder))
    click.echo(f"Report: {shown / 'report.md'}\nTo send: {shown / 'report.html'}")
    names = [path.name for path in written if path.suffix in (".pdf", ".svg", ".tex")]
    if exports or names:
        click.echo(f"Exported beside it: {', '.join(names) or 'nothing, for want of results'}")
