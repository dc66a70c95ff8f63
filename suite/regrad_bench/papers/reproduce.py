"""`regrad reproduce`: a paper's grid, run or resumed, and its verdicts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click
import torch
from tabulate import tabulate
from tqdm import tqdm

from regrad_bench.attack.pretrained import pretrained_label
from regrad_bench.console import run_with_progress, tally
from regrad_bench.data import DEFAULT_DATA
from regrad_bench.errors import UserError, unknown
from regrad_bench.estimate import estimate_seconds
from regrad_bench.jobs import Job, plan_jobs
from regrad_bench.papers import PAPERS
from regrad_bench.papers.paper import Inputs, Paper, Scale
from regrad_bench.papers.verdicts import COLUMNS, VERDICTS_FILE, render_verdicts, verdict_rows
from regrad_bench.records import Environment, Record, read_records
from regrad_bench.report import write_report
from regrad_bench.resuming import resumed


@dataclass(frozen=True)
class Run:
    paper: Paper
    jobs: Sequence[Job]
    folder: Path
    environment: Environment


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
        "data": named(paper.data, lambda source: Path(source).resolve().name),
        "weights": named(paper.weights, pretrained_label),
    }


def reproduce(runs: Sequence[Run], *, untimed: bool) -> list[Record]:
    """Run the cells that the folders lack, and give all their records.

    Every estimate comes first, so that missing data or weights show before hours are spent.
    """
    with ExitStack() as folders:
        finished = [folders.enter_context(resumed(run.folder, run.jobs)) for run in runs]
        left = [_announce(run, done, untimed) for run, done in zip(runs, finished, strict=True)]
        by_run = [_finish(*each) for each in zip(runs, left, finished, strict=True)]
    return [record for records in by_run for record in records]


def _announce(run: Run, finished: Sequence[Record], untimed: bool) -> list[Job]:
    """The jobs that are left."""
    cells, threads = [record.cell for record in finished], run.environment.threads
    done = [job for job in run.jobs if job.cell in cells]
    left = [job for job in run.jobs if job not in done]
    left = [job for job in left if not (untimed and "speed" in job.measures)]
    others = {record.environment.threads for record in finished if record.speed} - {threads}
    if others and any("speed" in job.measures for job in left):
        raise UserError(f"{run.folder} was timed with --threads {others.pop()}. Give the same.")
    torch.set_num_threads(threads)
    time = tqdm.format_interval(estimate_seconds(left, done))
    data = " and ".join(dict.fromkeys(job.cell.data for job in run.jobs))
    click.echo(
        f"{run.paper.name} on {data}: {len(done)} cells done, {len(left)} to run in about {time}."
    )
    return left


def _finish(run: Run, left: Sequence[Job], finished: Sequence[Record]) -> list[Record]:
    click.echo(f"\nRecords go to {run.folder} as cells end. The same command resumes.")
    run_with_progress(left, run.environment, finished, run.folder)
    records, page = read_records(run.folder), run.folder / VERDICTS_FILE
    write_report(run.folder)
    page.write_text(render_verdicts(run.paper, records), encoding="utf-8")
    click.echo(f"{tally(records)}.\n")
    click.echo(tabulate(verdict_rows(run.paper, records), COLUMNS, maxcolwidths=[40, 24, 24, None]))
    click.echo(f"\nVerdicts: {page}")
    return records
