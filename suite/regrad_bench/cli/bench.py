"""`regrad bench` and `regrad check`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from regrad_bench.cli.common import (
    command_line,
    exit_on_failure,
    run_options,
    setting_flag,
)
from regrad_bench.cli.report import label_option
from regrad_bench.config.grid import load_blocks
from regrad_bench.config.options import Options, flag_name
from regrad_bench.core.privacy import folder_name
from regrad_bench.errors import MissingPackage
from regrad_bench.papers.attack.settings import AttackBlock
from regrad_bench.records import Record, read_records
from regrad_bench.report.rule_labels import labelled, read_labels, with_labels, write_labels

if TYPE_CHECKING:
    from regrad_bench.execution.runs import Run


_DECLARATIONS = AttackBlock.declarations()  # a grid may hold the papers' attacks too


_RUN_PARAMETERS = [
    click.argument("grid", required=False),
    *(setting_flag(key, declared) for key, declared in _DECLARATIONS.items() if declared.help),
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
@label_option
def bench(**parameters: Any) -> None:
    """Check, measure and report a grid of cells.

    GRID is `tour`, `quick`, `full`, `gpu` or a TOML file, and a flag replaces that setting in it.
    With no GRID, the flags make the grid if they name a model; otherwise it is `quick`. With no
    --out, the run goes to a new folder under results/latest/. With --out, the same command
    resumes.
    """
    exit_on_failure(_run("bench", **parameters))


@click.command()
@_run_parameters
def check(**parameters: Any) -> None:
    """Check that methods compute their rules.

    Takes what `bench` takes, but measures nothing, and saves a run only with --out.
    """
    from regrad_bench.report.terminal import check_table

    if records := _run("check", **parameters):
        click.echo(f"\n{check_table(records)}")
    exit_on_failure(records)


def _run(
    command: str,
    grid: str | None,
    options: Options,
    reuse: tuple[Path, ...],
    out: Path | None,
    labels: tuple[tuple[str, str], ...] = (),
    **settings: Any,
) -> list[Record]:
    given = {key: value for key, value in settings.items() if value not in (None, ())}
    flags = {key: _value(key, value) for key, value in given.items()}
    blocks = load_blocks(grid, flags, AttackBlock)
    reused = [record for earlier in reuse for record in read_records(earlier)]

    from regrad_bench.execution.isolation import worker

    if not (options.dry_run or options.fans_out):
        worker.start("regrad_bench.execution.calls")  # it imports torch while this process does

    from regrad_bench.execution.planning import plan_jobs
    from regrad_bench.execution.resuming import new_folder
    from regrad_bench.execution.runs import Run

    jobs = plan_jobs(blocks)
    if command == "check":
        jobs = [replace(job, measures=frozenset()) for job in jobs]

    rules = [job.cell.rule for job in jobs]
    named = with_labels(read_labels(out) if out else {}, labels, rules) if labels else None

    # The recorded command names no folder of this machine, and nor does a cell.
    for key in [key for key in given if _DECLARATIONS[key].path]:
        given[key] = tuple(dict.fromkeys(str(getattr(job.cell, key)) for job in jobs))
    given |= options.recorded
    given["reuse"] = tuple(folder_name(earlier.resolve()) for earlier in reuse)
    run = Run(jobs, out, command_line(command, grid and Path(grid).name, given), options, reused)

    progress = run.status()
    if options.dry_run:
        run.dry_run(progress)
        return []
    if out:
        return _saved(run, out, "The same command resumes.", named)
    if command == "bench":
        folder = new_folder()
        how = f"To resume, add --out {shlex.quote(str(folder))} to the same command."
        return _saved(replace(run, folder=folder), folder, how, named)
    return run.finish(progress)


def _value(key: str, typed: Any) -> Any:
    declared = _DECLARATIONS[key]
    if not declared.commas:
        return typed
    try:
        return [(declared.type or str)(part.strip()) for part in typed.split(",")]
    except click.BadParameter as error:
        raise click.BadParameter(error.message, param_hint=flag_name(key)) from error


def _saved(
    run: "Run", folder: Path, how_to_resume: str, labels: dict[str, str] | None
) -> list[Record]:
    from regrad_bench.report import write_report

    with run.held() as progress:
        if labels is not None:
            write_labels(folder, labels)
        click.echo(f"Records go to {click.format_filename(folder)} as cells end. {how_to_resume}")
        if progress.finished:
            click.echo(f"{len(progress.done)} cells done, {len(progress.left)} to run.")
        records = run.finish(progress)
        try:
            write_report(folder)
        except MissingPackage as error:
            click.echo(str(error), err=True)
            return records

    from regrad_bench.report.closing_table import closing_table  # its packages are there

    click.echo(f"\n{closing_table(labelled(records, read_labels(folder)))}\n")
    click.echo(f"Report: {click.format_filename(folder / 'report.html')}")
    return records
