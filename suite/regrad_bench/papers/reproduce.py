"""`regrad reproduce`: a paper's grid, run or resumed, and its verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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


def reproduce(
    paper: Paper, jobs: Sequence[Job], folder: Path, environment: Environment, *, untimed: bool
) -> list[Record]:
    """Run the cells that the folder lacks. Gives all its records."""
    with resumed(folder, jobs) as finished:
        cells = [record.cell for record in finished]
        done = [job for job in jobs if job.cell in cells]
        left = [
            job for job in jobs if job not in done and not (untimed and "speed" in job.measures)
        ]
        torch.set_num_threads(environment.threads)
        time = tqdm.format_interval(estimate_seconds(left, done))
        click.echo(f"{paper.name}: {len(done)} cells done, {len(left)} to run in about {time}.")
        click.echo(f"Data: {', '.join(dict.fromkeys(job.cell.data for job in jobs))}.")
        click.echo(f"Records go to {folder} as cells end. The same command resumes.")
        run_with_progress(left, environment, finished, folder)
        records = read_records(folder)
        write_report(folder)
        (folder / VERDICTS_FILE).write_text(render_verdicts(paper, records), encoding="utf-8")
    click.echo(f"{tally(records)}.\n")
    click.echo(tabulate(verdict_rows(paper, records), COLUMNS, maxcolwidths=[40, 24, 24, None]))
    click.echo(f"\nVerdicts: {folder / VERDICTS_FILE}")
    return records


def recorded_inputs(given: Mapping[str, str], roles: Inputs) -> tuple[str, ...]:
    """As `role=name`, with no folder of this machine."""
    return tuple(f"{role}={pretrained_label(given[role])}" for role in roles if role in given)
