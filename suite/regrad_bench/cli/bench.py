"""`regrad bench` and `regrad check`."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from regrad_bench.cli.common import (
    COUNT,
    command_line,
    exit_on_failure,
    recorded_options,
    run_options,
)
from regrad_bench.config.grid import Block, load_blocks
from regrad_bench.config.options import Options
from regrad_bench.core.privacy import folder_name
from regrad_bench.records import Record, read_records

if TYPE_CHECKING:
    from regrad_bench.execution.runs import Run


def _setting(key: str, metavar: str, text: str, **kwargs: Any) -> Callable[[Any], Any]:
    """The flag for a grid key. It has no default of its own, which would override a grid's."""
    if default := ",".join(str(value) for value in getattr(Block, key, ()) if value):
        text += f"  [default: {default}]"
    return click.option(f"--{key}", metavar=metavar, help=text, **kwargs)


_RUN_PARAMETERS = [
    click.argument("grid", required=False),
    _setting(
        "model", "NAME", "A model from `regrad list`, or mine.py:build. Repeatable.", multiple=True
    ),
    _setting(
        "data",
        "NAME|PATH",
        "A data set, a folder of one, or mine.py:load.  [default: the shipped one]",
    ),
    _setting(
        "rule", "RULE", "A rule or mine.py:Name, and its settings. Repeatable.", multiple=True
    ),
    _setting(
        "method", "NAME", "How the rule is computed, or mine.py:Name. Repeatable.", multiple=True
    ),
    _setting(
        "layers",
        "GLOB",
        "Layers by name, or `conv` or `linear`; repeat to add more.  "
        "[default: every Linear and convolution but the output layer]",
        multiple=True,
    ),
    _setting("batch", "N", "Batch size. Repeatable.", multiple=True, type=COUNT),
    _setting("size", "PX", "Side of an image.  [default: the data's own]", type=COUNT),
    _setting("dtype", "TYPE", "Of the model and the images."),
    _setting("device", "DEVICE", "Such as cpu or cuda."),
    _setting("measure", "LIST", "Any of speed, memory and accuracy, joined by commas."),
    _setting("epochs", "N", "Epochs of training, for accuracy.", type=COUNT),
    _setting("lr", "RATE", "Peak learning rate.", type=click.FloatRange(min=0, min_open=True)),
    _setting("optimizer", "NAME", "sgd, or adam at a constant rate."),
    _setting("seeds", "N", "How many seeds to train with.", type=COUNT),
    click.option(
        "--reuse",
        metavar="DIR",
        type=Path,
        multiple=True,
        help="Take finished trainings from this earlier run. Repeatable.",
    ),
    click.option(
        "--out",
        metavar="DIR",
        type=Path,
        help="The run's folder. If it holds this run already, the run resumes.",
    ),
]


def _run_parameters(command: Any) -> Any:
    command = run_options(command)
    for parameter in reversed(_RUN_PARAMETERS):
        command = parameter(command)
    return command


@click.command()
@_run_parameters
def bench(**parameters: Any) -> None:
    """Check, measure and report a grid of cells.

    GRID is `quick`, `full` or a TOML file, and a flag replaces that setting throughout it. With
    no GRID, the flags make the grid if they name a model; otherwise it is `quick`. With no --out,
    the run goes to a new folder under results/latest/. With --out, the same command resumes.
    """
    exit_on_failure(_run("bench", **parameters))


@click.command()
@_run_parameters
def check(**parameters: Any) -> None:
    """Check that methods compute their rules.

    Takes what `bench` takes, but measures nothing, and saves a run only with --out.
    """
    from regrad_bench.execution.console import check_table

    if records := _run("check", **parameters):
        click.echo(f"\n{check_table(records)}")
    exit_on_failure(records)


def _run(
    command: str,
    grid: str | None,
    options: Options,
    reuse: tuple[Path, ...],
    out: Path | None,
    **settings: Any,
) -> list[Record]:
    given = {key: value for key, value in settings.items() if value not in (None, ())}
    flags = dict(given)
    if "measure" in flags:
        flags["measure"] = [name.strip() for name in flags["measure"].split(",")]
    blocks = load_blocks(grid, flags)
    reused = [record for earlier in reuse for record in read_records(earlier)]

    from regrad_bench.execution.planning import plan_jobs
    from regrad_bench.execution.resuming import new_folder
    from regrad_bench.execution.runs import Run

    jobs = plan_jobs(blocks)
    if command == "check":
        jobs = [replace(job, measures=frozenset()) for job in jobs]

    # The recorded command names no folder of this machine, and nor does a cell.
    for key in given.keys() & {"model", "data", "rule", "method"}:
        given[key] = tuple(dict.fromkeys(str(getattr(job.cell, key)) for job in jobs))
    given |= recorded_options(options)
    given["reuse"] = tuple(folder_name(earlier.resolve()) for earlier in reuse)
    run = Run(jobs, out, command_line(command, grid and Path(grid).name, given), options, reused)

    progress = run.status()
    if options.dry_run:
        run.dry_run(progress)
        return []
    if out:
        return _saved(run, out, "The same command resumes.")
    if command == "bench":
        folder = new_folder()
        how = f"To resume, add --out {shlex.quote(str(folder))} to the same command."
        return _saved(replace(run, folder=folder), folder, how)
    return run.finish(progress)


def _saved(run: "Run", folder: Path, how_to_resume: str) -> list[Record]:
    from regrad_bench.report import write_report

    with run.held() as progress:
        click.echo(f"Records go to {click.format_filename(folder)} as cells end. {how_to_resume}")
        if progress.finished:
            click.echo(f"{len(progress.done)} cells done, {len(progress.left)} to run.")
        records = run.finish(progress)
        write_report(folder)
    click.echo(f"Report: {click.format_filename(folder / 'report.html')}")
    return records
