"""The time of `regrad --help`, and of a report at the usual size and at multiples of it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import click

from regrad_bench.execution.environment import describe_environment
from regrad_bench.records import append_record, read_records
from regrad_bench.report import write_report

USUAL = Path(__file__).parents[2] / "results" / "tour"
HELP_SECONDS = 0.5


def multiplied(folder: Path, times: int) -> int:
    """Write the usual run at `times` batch sizes, so that all cells differ. Gives their number."""
    records = read_records(USUAL)
    for extra in range(times):
        for record in records:
            cell = replace(record.cell, batch=record.cell.batch + 100 * extra)
            append_record(folder, replace(record, cell=cell))
    return times * len(records)


def report_seconds(times: int, repeats: int) -> tuple[int, float]:
    with TemporaryDirectory() as name:
        cells = multiplied(folder := Path(name), times)
        return cells, min(repeat(lambda: write_report(folder), number=1, repeat=repeats))


@click.command(help=__doc__)
@click.option("--times", multiple=True, default=[10, 100], type=click.IntRange(2))
@click.option("--repeats", default=1, type=click.IntRange(1), help="The quickest one counts.")
def measure(times: tuple[int, ...], repeats: int) -> None:
    machine = describe_environment("", None)
    print(f"{machine.cpu}, {machine.system}, Python {machine.versions['python']}")
    command = [Path(sys.executable).with_name("regrad"), "--help"]
    helps = repeat(lambda: subprocess.check_output(command), number=1, repeat=10)
    print(f"regrad --help: {median(helps):.2f} s, and at most {max(helps):.2f} s of 10")
    passed = median(helps) < HELP_SECONDS

    cells, usual = report_seconds(1, repeats + 1)  # the first also pays for the imports
    print(f"Report of {cells:,} cells: {usual:.1f} s")
    for multiple in times:
        cells, seconds = report_seconds(multiple, repeats)
        print(f"Report of {cells:,} cells: {seconds:.1f} s, {seconds / usual:.1f}× for {multiple}×")
        passed &= seconds / usual <= multiple
    sys.exit(not passed)


if __name__ == "__main__":
    measure()
