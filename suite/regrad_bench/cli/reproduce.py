"""`regrad reproduce`."""

from pathlib import Path

import click

from regrad_bench.cli.common import command_line, exit_on_failure, run_options
from regrad_bench.config.options import Options
from regrad_bench.errors import UserError


@click.command()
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
@click.option("--out", metavar="DIR", type=Path, help="The run's folder, for one NAME.")
@run_options
def reproduce(
    names: tuple[str, ...],
    quick: bool,
    full: bool,
    data: tuple[str, ...],
    weights: tuple[str, ...],
    untimed: bool,
    device: str,
    options: Options,
    out: Path | None,
) -> None:
    """Test a paper's claims, and give a verdict on each.

    NAME is a paper from `regrad list`, or `all`. With no --out, the run goes to a folder of that
    name under results/latest/. The same command resumes it.
    """
    from regrad_bench.execution.resuming import LATEST
    from regrad_bench.execution.runs import Run
    from regrad_bench.papers import reproduce as steps
    from regrad_bench.papers.paper import Scale

    if quick and full:
        raise UserError("Choose one of --quick and --full.")
    scale: Scale = "quick" if quick else "full" if full else "standard"
    papers = steps.papers_named(names)
    if out and len(papers) > 1:
        raise UserError("--out holds one run, so it takes one NAME.")
    given = steps.given_inputs("data", data, papers) | steps.given_inputs(
        "weights", weights, papers
    )
    switches = {"quick": quick, "full": full, "untimed": untimed, **options.recorded}
    runs = []
    for paper in papers:
        jobs = steps.plan(paper, scale, given, device)
        flags = {**steps.recorded_inputs(paper, given), **switches, "device": device}
        line = command_line("reproduce", paper.name, flags)
        folder = out or LATEST / f"{paper.name}-{scale}".removesuffix("-standard")
        runs.append((paper, Run(jobs, folder, line, options, untimed=untimed)))
    if options.dry_run:
        steps.dry_run(runs)
    else:
        exit_on_failure(steps.reproduce(runs))
