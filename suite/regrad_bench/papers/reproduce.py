"""`regrad reproduce`: a paper's grid, run or resumed, and its verdicts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
from tabulate import tabulate

from regrad_bench.core.atomic_write import atomic_write
from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import folder_name
from regrad_bench.data import DEFAULT_DATA
from regrad_bench.errors import UserError, unknown
from regrad_bench.execution.job import Job
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.execution.resuming import Progress
from regrad_bench.execution.runs import Run
from regrad_bench.models.hub import pretrained_label
from regrad_bench.papers.catalog import PAPERS
from regrad_bench.papers.paper import Inputs, Paper, Scale
from regrad_bench.papers.verdicts import COLUMNS, render_verdicts, verdict_rows
from regrad_bench.records import Record
from regrad_bench.report import VERDICTS_FILE, write_report


def papers_named(names: Sequence[str]) -> list[Paper]:
    for name in names:
        if name not in (*PAPERS, "all"):
            raise unknown("paper", name, [*PAPERS, "all"])
    return [PAPERS[name] for name in (PAPERS if "all" in names else dict.fromkeys(names))]


def given_inputs(flag: str, texts: Sequence[str], papers: Sequence[Paper]) -> dict[str, str]:
    """The values of --data or --weights by role. Where there is one role, it can go unnamed."""
    known = {role for paper in PAPERS.values() for role in getattr(paper, flag)}
    needed = list(dict.fromkeys(role for paper in papers for role in getattr(paper, flag)))
    given: dict[str, str] = {}
    for text in texts:
        role, named, value = text.partition("=")
        if not named or Path(text).exists():
            if len(needed) != 1:
                forms = " ".join(f"--{flag} {role}=PATH" for role in needed)
                raise UserError(
                    f"Say what {text} is for: {forms}." if forms else f"--{flag} is not used."
                )
            role, value = needed[0], text
        if role not in known:
            raise unknown(f"--{flag} name", role, needed)
        if role in given or not value:
            raise UserError(f"--{flag} takes one value for {role}.")
        given[role] = value
    return given


def plan(paper: Paper, scale: Scale, given: Inputs, device: str) -> list[Job]:
    """The quick form runs on the shipped data, wherever that can stand in."""
    data = {
        role: name and (DEFAULT_DATA if scale == "quick" else name)
        for role, name in paper.data.items()
    }
    blocks = paper.blocks(scale, {**data, **paper.weights, **given})
    return plan_jobs(replace(block, device=(device,)) for block in blocks)


def recorded_inputs(paper: Paper, given: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The flags that concern this paper, with no folder of this machine."""

    def named(roles: Inputs, label: Callable[[str], str]) -> tuple[str, ...]:
        return tuple(f"{role}={label(given[role])}" for role in roles if role in given)

    return {
        "data": named(paper.data, lambda source: folder_name(typed_path(source).resolve())),
        "weights": named(paper.weights, pretrained_label),
    }


def dry_run(runs: Sequence[tuple[Paper, Run]]) -> None:
    for paper, run in runs:
        click.echo(f"{_title(paper, run)}:\n")
        run.dry_run(run.status())


def reproduce(runs: Sequence[tuple[Paper, Run]]) -> list[Record]:
    """Run the cells that the folders lack, and give all their records.

    Every estimate comes first, so that missing data or weights show before hours are spent.
    """
    for _, run in runs:
        run.status()  # if one folder is refused, none has been touched
    with ExitStack() as folders:
        begun = [(paper, run, folders.enter_context(run.held())) for paper, run in runs]
        for paper, run, progress in begun:
            click.echo(f"{_title(paper, run)}: {run.forecast(progress)}.")
        return [record for each in begun for record in _finish(*each)]


def _title(paper: Paper, run: Run) -> str:
    return f"{paper.name} on {' and '.join(dict.fromkeys(job.cell.data for job in run.jobs))}"


def _finish(paper: Paper, run: Run, progress: Progress) -> list[Record]:
    assert run.folder
    click.echo(f"\nRecords go to {run.folder} as cells end. The same command resumes.")
    records, page = run.finish(progress), run.folder / VERDICTS_FILE
    write_report(run.folder)
    with atomic_write(page) as file:
        file.write(render_verdicts(paper, records).encode())
    table = tabulate(verdict_rows(paper, records), COLUMNS, maxcolwidths=[40, 24, 24, None])
    click.echo(f"\n{table}\n\nVerdicts: {page}")
    return records
