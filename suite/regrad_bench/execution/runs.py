"""A grid in its folder, from what is left to the last record. `bench` and `reproduce` share it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import torch

from regrad_bench import report
from regrad_bench.config.options import Options
from regrad_bench.errors import MissingPackage, UserError
from regrad_bench.execution.console import plan_table, run_with_progress
from regrad_bench.execution.environment import describe_environment
from regrad_bench.execution.estimate import estimate_seconds
from regrad_bench.execution.identity.changes import Present, listed, mixed
from regrad_bench.execution.identity.reuse import reusable
from regrad_bench.execution.job import Job
from regrad_bench.execution.kernels import build_kernels
from regrad_bench.execution.resuming import (
    SET_ASIDE,
    Progress,
    Stored,
    drop_replaced,
    finished_records,
    progress_of,
    resumed,
)
from regrad_bench.measure.journal import JOURNAL_FOLDER
from regrad_bench.records import Environment, Record, check_storable, read_records
from regrad_bench.report.labels import counted, printable
from regrad_bench.report.sharing import shareable_command
from regrad_bench.report.terminal import tally

SLURM_THREADS = 4


@dataclass(frozen=True)
class Run:
    jobs: Sequence[Job]
    folder: Path | None
    command: str  # as it is recorded
    options: Options
    reused: Sequence[Record] = ()
    untimed: bool = False  # leave the timed cells for later
    present: Present = field(default_factory=Present)

    def status(self) -> Progress:
        """How far the run has come, or why it cannot go on. Nothing is written."""
        blank = Environment("", shareable_command(self.command), None, None, {}, "", "", None, 1)
        for job in self.jobs:
            check_storable(job.cell, blank)
        changes, folder = self.present.changes, self.folder
        progress = self._progress(
            finished_records(folder, self.jobs, changes) if folder else Stored()
        )
        records, layout = [record for _, record in progress.finished], self.options.layout
        others = {each.environment.threads for each in records if _was_timed(each)} - {self.threads}
        if others and any(job.times_steps for job in progress.left):
            raise UserError(
                f"{self.folder} was timed with --threads {others.pop()}. Give the same."
            )
        if layout and any(record.layout not in (layout, None) for record in records):
            raise UserError(
                f"{self.folder} has cells that are not in {layout}. "
                "Leave out --layout, or give another --out."
            )
        return progress

    @contextmanager
    def held(self) -> Iterator[Progress]:
        """Keep other writers from the folder, and clear it of what a kill has left."""
        assert self.folder
        with resumed(self.folder, self.jobs, self.present.changes) as stored:
            if stored.changes:  # or an interrupted run would still show the old figures
                (self.folder / report.VERDICTS_FILE).unlink(missing_ok=True)
                with suppress(MissingPackage):
                    report.write_report(self.folder)
            yield self._progress(stored)

    def _progress(self, stored: Stored) -> Progress:
        progress = progress_of(self.jobs, stored.records)
        left = [job for job in progress.left if not (self.untimed and "speed" in job.measures)]
        finished = [  # with digests, other cells can take an older record's baseline
            (job, replace(record, digests=self.present.made(job, record)))
            for job, record in progress.finished
        ]
        reused, changes = reusable(self.reused, left, self.present)
        notes = [f"--reuse leaves out trainings: {listed(changes)}."] if changes else []
        if stored.changes:
            why = listed(change for each in stored.changes for change in each)
            notes.append(
                f"Out of date: {counted(len(stored.changes), 'record')}, since {why}. "
                f"What is out of date is kept in {Path(self.folder or '', SET_ASIDE)}."
            )
        return Progress(progress.done, left, finished, notes, reused)

    @property
    def threads(self) -> int:
        """Of each worker. Unless told otherwise, local workers divide the cores among them."""
        options = self.options
        if options.slurm:
            return options.threads or int(options.slurm.get("cpus-per-task", SLURM_THREADS))
        return options.threads or max(1, torch.get_num_threads() // (options.workers or 1))

    def forecast(self, progress: Progress) -> str:
        """Such as `2 cells done, 4 to run in about 01:30`."""
        from tqdm import tqdm

        default = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            time = tqdm.format_interval(estimate_seconds(progress.left, progress.done))
        finally:
            torch.set_num_threads(default)
        shared = " of one worker's time" if self.options.fans_out else ""
        return (
            f"{len(progress.done)} cells done, {len(progress.left)} to run in about {time}{shared}"
        )

    def dry_run(self, progress: Progress) -> None:
        _tell(progress.notes)
        click.echo(plan_table(progress.done, progress.left))
        click.echo(f"\n{self.forecast(progress)}. Nothing was written.")

    def finish(self, progress: Progress) -> list[Record]:
        """Run what is left, and give every record. The folder must be `held`."""
        if not self.options.slurm:
            build_kernels(progress.left)
        environment = describe_environment(shareable_command(self.command), self.threads)
        _tell(progress.notes)
        if progress.left:
            self._warn_of_changes(progress, environment)
        records = run_with_progress(
            progress.left,
            environment,
            progress.reused,
            self.folder,
            self.options,
            progress.finished,
        )
        if self.folder:
            if len(progress.finished) > len(progress.done):
                drop_replaced(self.folder)
            records = read_records(self.folder)
            trains = not self.untimed and any("accuracy" in job.measures for job in self.jobs)
            if trains and all(record.status != "error" for record in records):
                shutil.rmtree(self.folder / JOURNAL_FOLDER, ignore_errors=True)
        # Two folders of one name differ without having changed.
        if len({repr(job.cell) for job in self.jobs}) == len(self.jobs) and (
            changes := mixed(records)
        ):
            _tell(
                [f"Between cells of this run, {listed(changes)}. Resume it to redo the older ones."]
            )
        click.echo(f"{tally(records)}.")
        return records

    def _warn_of_changes(self, progress: Progress, environment: Environment) -> None:
        def facts(of: Environment) -> dict[str, object]:
            shared = {"--threads": of.threads, "torch": of.versions.get("torch")}
            # On Slurm, this machine is not the one that runs the cells.
            return shared | {"commit": of.commit} | ({} if self.options.slurm else {"CPU": of.cpu})

        now = facts(environment)
        changes = {
            f"{name} {then} (now {now[name]})": None
            for _, record in progress.finished
            for name, then in facts(record.environment).items()
            if then != now[name]
        }
        if changes:
            click.echo(
                f"Warning: finished cells ran with {', '.join(changes)}. "
                "The rest may differ from them in timing and rounding.",
                err=True,
            )


def _was_timed(record: Record) -> bool:
    trainings = record.accuracy.rule.trainings if record.accuracy else ()
    return bool(record.speed) or any(training.paired for training in trainings)


def _tell(notes: Sequence[str]) -> None:
    for note in notes:
        click.echo(printable(note), err=True)
