"""The `regrad` command. Each subcommand imports what it needs, so `--help` loads no torch."""

import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from regrad_bench.errors import UserError
from regrad_bench.grid import Block, grid_names, load_blocks
from regrad_bench.records import Record, read_records

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_COUNT = click.IntRange(min=1)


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
    _setting("batch", "N", "Batch size. Repeatable.", multiple=True, type=_COUNT),
    _setting("size", "PX", "Side of an image.  [default: the data's own]", type=_COUNT),
    _setting("dtype", "TYPE", "Of the model and the images."),
    _setting("device", "DEVICE", "Such as cpu or cuda."),
    _setting("measure", "LIST", "Any of speed, memory and accuracy, joined by commas."),
    _setting("epochs", "N", "Epochs of training, for accuracy.", type=_COUNT),
    _setting("lr", "RATE", "Peak learning rate.", type=click.FloatRange(min=0, min_open=True)),
    _setting("optimizer", "NAME", "sgd, or adam at a constant rate."),
    _setting("seeds", "N", "How many seeds to train with.", type=_COUNT),
    click.option("--threads", metavar="N", type=_COUNT, help="CPU threads.  [default: torch's]"),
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


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands)
def main() -> None:
    """Check and measure changes to PyTorch's backward pass."""


@main.command()
@_run_parameters
def bench(**parameters: Any) -> None:
    """Check, measure and report a grid of cells.

    GRID is `quick`, `full` or a TOML file, and a flag replaces that setting throughout it. With
    no GRID, the flags make the grid if they name a model; otherwise it is `quick`. With no --out,
    the run goes to a new folder under results/latest/.
    """
    _exit_on_failure(_run("bench", **parameters))


@main.command()
@_run_parameters
def check(**parameters: Any) -> None:
    """Check that methods compute their rules.

    Takes what `bench` takes, but measures nothing, and saves a run only with --out.
    """
    from regrad_bench.console import check_table

    records = _run("check", **parameters)
    click.echo(f"\n{check_table(records)}")
    _exit_on_failure(records)


@main.command()
@click.argument("folder", metavar="DIR", type=Path)
def report(folder: Path) -> None:
    """Redraw a run's tables and figures from its records."""
    from regrad_bench.report import write_report

    write_report(folder)
    click.echo(f"Report: {folder / 'report.md'}")


@main.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--quick", is_flag=True, help="A short trial, too small for most verdicts.")
@click.option("--full", is_flag=True, help="At the paper's scale, which wants a GPU.")
@click.option(
    "--data", metavar="[SET=]PATH", multiple=True, help="A copy of mnist, cifar10 or nips17."
)
@click.option(
    "--weights",
    metavar="MODEL=NAME|PATH",
    multiple=True,
    help="Another source for dwp's resnet18, resnet50 or vit.",
)
@click.option("--untimed", is_flag=True, help="Leave the timed cells for a later, quiet run.")
@click.option("--device", metavar="DEVICE", default="cpu", help="Such as cpu or cuda.")
@click.option("--threads", metavar="N", type=_COUNT, help="CPU threads.  [default: torch's]")
@click.option("--out", metavar="DIR", type=Path, help="The run's folder, for one NAME.")
def reproduce(
    names: tuple[str, ...],
    quick: bool,
    full: bool,
    data: tuple[str, ...],
    weights: tuple[str, ...],
    untimed: bool,
    device: str,
    threads: int | None,
    out: Path | None,
) -> None:
    """Test a paper's claims, and give a verdict on each.

    NAME is a paper from `regrad list`, or `all`. With no --out, the run goes to a folder of that
    name under results/latest/. The same command resumes it.
    """
    from regrad_bench.environment import describe_environment
    from regrad_bench.papers import reproduce as steps
    from regrad_bench.papers.paper import Scale
    from regrad_bench.runner import LATEST

    if quick and full:
        raise UserError("Choose one of --quick and --full.")
    scale: Scale = "quick" if quick else "full" if full else "standard"
    papers = steps.papers_named(names)
    if out and len(papers) > 1:
        raise UserError("--out holds one run, so it takes one NAME.")
    given = steps.given_inputs("data", data, papers) | steps.given_inputs(
        "weights", weights, papers
    )
    switches = {"quick": quick, "full": full, "untimed": untimed, "threads": threads}
    runs = []
    for paper in papers:
        jobs = steps.plan(paper, scale, given, device)
        flags = {**steps.recorded_inputs(paper, given), **switches, "device": device}
        environment = describe_environment(_command_line("reproduce", paper.name, flags), threads)
        folder = out or LATEST / f"{paper.name}-{scale}".removesuffix("-standard")
        runs.append(steps.Run(paper, jobs, folder, environment))
    _exit_on_failure(steps.reproduce(runs, untimed=untimed))


@main.command(name="list")
def list_names() -> None:
    """List the rules, methods, models, data sets, grids and papers."""
    import regrad
    from regrad_bench.data import data_names
    from regrad_bench.models import model_names
    from regrad_bench.papers import PAPERS
    from regrad_bench.rule_specs import RULES, setting_names

    sections = {
        "rules": [f"{rule} ({', '.join(setting_names(rule))})" for rule in RULES],
        "methods": regrad.method_names(),
        "models": model_names(),
        "data": data_names(),
        "grids": grid_names(),
        "papers": list(PAPERS),
    }
    formatter = click.HelpFormatter()
    formatter.write_dl([(title, ", ".join(names)) for title, names in sections.items()])
    click.echo(formatter.getvalue(), nl=False)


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
    line = _command_line(command, grid and Path(grid).name, given)
    records = run_with_progress(jobs, describe_environment(line, threads), reused, folder)
    click.echo(f"{tally(records)}.")
    if folder:
        write_report(folder)
        click.echo(f"Report: {folder / 'report.md'}")
    return records


def _command_line(command: str, grid: str | None, flags: Mapping[str, Any]) -> str:
    words = ["regrad", command, *([grid] if grid else [])]
    for key, values in flags.items():
        for value in values if isinstance(values, tuple) else [values]:
            if isinstance(value, bool):
                words += [f"--{key}"] * value
            elif value is not None:
                words += [f"--{key}", str(value)]
    return shlex.join(words)


def _exit_on_failure(records: list[Record]) -> None:
    if any(record.status in ("wrong", "error") for record in records):
        sys.exit(FAILED)
