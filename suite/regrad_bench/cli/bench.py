"""`regrad bench` and `regrad check`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from regrad_bench.cli.common import COUNT, command_line, exit_on_failure
from regrad_bench.grid import Block, load_blocks
from regrad_bench.records import Record, read_records


def _setting(key: str, metavar: str, text: str, **kwargs: Any) -> Callable[[Any], Any]:
    """The flag for a grid key. It has no default of its own, which would override a grid's."""
    if default := ",".join(str(value) for value in getattr(Block, key, ()) if value):
        text += f"  [default: {default}]"
    return click.option(f"--{key}", metavar=metavar, help=text, **kwargs)


_RUN_PARAMETERS = [
    click.argument("grid", required=False),
    _setting("model", "NAME", "A model from `regrad list`. Repeatable.", multiple=True),
    _setting("data", "NAME|PATH", "A data set, or a folder of one.  [default: the shipped one]"),
    _setting("rule", "RULE", "A rule and its settings. Repeatable.", multiple=True),
    _setting("method", "NAME", "How the rule is computed. Repeatable.", multiple=True),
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
    click.option("--threads", metavar="N", type=COUNT, help="CPU threads.  [default: torch's]"),
    click.option(
        "--reuse",
        metavar="DIR",
        type=Path,
        multiple=True,
        help="Take finished trainings from this earlier run. Repeatable.",
    ),
    click.option("--out", metavar="DIR", type=Path, help="A new or empty folder for the run."),
]


def _run_parameters(command: Any) -> Any:
    for parameter in reversed(_RUN_PARAMETERS):
        command = parameter(command)
    return command


@click.command()
@_run_parameters
def bench(**parameters: Any) -> None:
    """Check, measure and report a grid of cells.

    GRID is `quick`, `full` or a TOML file, and a flag replaces that setting throughout it. With
    no GRID, the flags make the grid if they name a model; otherwise it is `quick`. With no --out,
    the run goes to a new folder under results/latest/.
    """
    exit_on_failure(_run("bench", **parameters))


@click.command()
@_run_parameters
def check(**parameters: Any) -> None:
    """Check that methods compute their rules.

    Takes what `bench` takes, but measures nothing, and saves a run only with --out.
    """
    from regrad_bench.console import check_table

    records = _run("check", **parameters)
    click.echo(f"\n{check_table(records)}")
    exit_on_failure(records)


def _run(
    command: str,
    grid: str | None,
    threads: int | None,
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

    from regrad_bench.console import run_with_progress, tally
    from regrad_bench.environment import describe_environment
    from regrad_bench.jobs import plan_jobs
    from regrad_bench.report import write_report
    from regrad_bench.runner import claim_folder

    jobs = plan_jobs(blocks)
    if command == "check":
        jobs = [replace(job, measures=frozenset()) for job in jobs]
    folder = claim_folder(out) if command == "bench" or out else None
    if folder:
        click.echo(f"Records go to {folder} as cells end.")

    # The recorded command names no folder of this machine.
    if "data" in given:
        given["data"] = jobs[0].cell.data
    if "model" in given:
        given["model"] = tuple(dict.fromkeys(job.cell.model for job in jobs))
    given |= {"threads": threads, "reuse": tuple(earlier.resolve().name for earlier in reuse)}
    line = command_line(command, grid and Path(grid).name, given)
    records = run_with_progress(jobs, describe_environment(line, threads), reused, folder)
    click.echo(f"{tally(records)}.")
    if folder:
        write_report(folder)
        click.echo(f"Report: {folder / 'report.md'}")
    return records
