"""`regrad compare`."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from regrad_bench.cli.common import FAILED
from regrad_bench.core.paths import typed_path
from regrad_bench.errors import UserError
from regrad_bench.records import Record, read_records
from regrad_bench.report.labels import printable


@click.command()
@click.argument("a", type=Path)
@click.argument("b", type=Path)
@click.option(
    "--tolerance",
    metavar="PERCENT",
    type=float,
    default=5,
    show_default=True,
    help="Smaller changes of a step's time, of memory and of size do not count.",
)
@click.option("--strict", is_flag=True, help="Also fail on what is unclear.")
@click.option("--allow-missing", is_flag=True, help="Pass although B lacks cells or measures of A.")
def compare(a: Path, b: Path, tolerance: float, strict: bool, allow_missing: bool) -> None:
    """Show what changed from run A to run B, beyond the noise.

    Each may be a folder of repeated runs, which a verdict on speed needs.
    Exits with 1 if anything is worse in B, or missing from it.
    """
    if not 0 <= tolerance < math.inf:
        raise UserError(f"--tolerance takes a percentage of 0 or more, not {tolerance:g}.")

    from regrad_bench.compare import Verdict, compare_runs
    from regrad_bench.compare.text import render_comparison

    before, after = _read_sides(typed_path(a), typed_path(b))
    comparison = compare_runs(before, after, tolerance / 100)
    for warning in comparison.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    click.echo(render_comparison(comparison, [*before, *after]))
    fails = {Verdict.WORSE: True, Verdict.MISSING: not allow_missing, Verdict.UNCLEAR: strict}
    if any(fails.get(change.verdict) for change in comparison.changes):
        sys.exit(FAILED)


def _read_sides(a: Path, b: Path) -> Iterator[list[Record]]:
    from regrad_bench.compare.repeats import doubts, pool, runs_in

    sides = {"A": runs_in(a), "B": runs_in(b)}
    first, second = ({folder.resolve() for folder in side} for side in sides.values())
    if first != second and (both := first & second):
        raise UserError(f"The run {min(both).name} is part of both A and B. Keep the sides apart.")
    for name, folders in sides.items():
        runs = [read_records(folder) for folder in folders]
        if len(runs) > 1:
            click.echo(f"{name} is {len(runs)} runs, taken as repeats.")
        for doubt in doubts(runs):
            click.echo(f"Warning: in {name}, {doubt}.", err=True)
        yield pool(runs)
