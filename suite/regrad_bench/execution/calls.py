"""The calls that a run hands to workers, and what they learn from each other's answers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from regrad_bench.config.options import Options
from regrad_bench.core.progress import progress_logged
from regrad_bench.execution.cell import run_cell
from regrad_bench.execution.environment import on_this_machine
from regrad_bench.execution.fork_server import report_progress
from regrad_bench.execution.isolation import STALL_SECONDS
from regrad_bench.execution.job import Job
from regrad_bench.execution.layouts import Choice, Layouts, choose_layout
from regrad_bench.execution.progress_log import PROGRESS_FILE
from regrad_bench.execution.worker import Limit, Worker, WorkerDied
from regrad_bench.measure.accuracy import search_of
from regrad_bench.measure.journal import JOURNAL_FOLDER, Journal
from regrad_bench.measure.trainings import Trainings, baseline_of
from regrad_bench.records import Environment, Layout, Record
from regrad_bench.report.labels import printable

_STALLED = Limit(
    STALL_SECONDS,
    "The cell went an hour without a training step, so it was taken to hang. "
    "If it needs longer, give --timeout.",
    renewed_by_progress=True,
)


@dataclass(frozen=True)
class Call:
    job: Job
    function: Callable[..., Any]
    args: tuple[Any, ...]
    limit: Limit | None
    preload: Callable[[], object] | None = None  # see `Worker.preload`

    def run_in(self, worker: Worker) -> Any:
        """The function's answer, or else the `WorkerDied`."""
        worker.limit, worker.preload = self.limit, self.preload
        try:
            return worker.call(self.function, *self.args)
        except WorkerDied as death:
            return death


class Calls:
    """Makes a run's calls, so that no layout is chosen twice and no training is done twice."""

    def __init__(
        self,
        jobs: Sequence[Job],
        environment: Environment,
        options: Options,
        reused: Iterable[Record],
        finished: Sequence[tuple[Job, Record]],
        folder: Path | None = None,
    ) -> None:
        self.layouts = Layouts(jobs, finished, options.layout)
        self._environment, self._options = environment, options
        self._folder = folder and folder.absolute()
        self._reused = Trainings()
        for record in reused:
            self._reused.add_record(record, _machine(record.environment) != _machine(environment))
        # Not by cell alone, since two folders of images can have one name.
        self._trained: dict[object, Trainings] = defaultdict(Trainings)
        for job, record in finished:
            self._trained[job.layout_key].add_record(record)

    def for_layout(self, job: Job) -> Call:
        timed = self.layouts.needs_timing(job)
        return self._call(choose_layout, job, timed, self._environment.threads)

    def for_cell(self, job: Job) -> Call:
        choice = self.layouts.of(job)
        assert choice
        function = _run_on_a_node if self._options.slurm else run_cell
        return self._call(function, job, choice.layout, self.known(job), self._environment)

    def known(self, job: Job) -> Trainings:
        choice = self.layouts.of(job)
        machine = *_machine(self._environment), choice and choice.layout
        journal = Journal(self._folder / JOURNAL_FOLDER, machine) if self._folder else None
        sources = self._reused, self._trained[job.layout_key]
        return Trainings.of_cell(job.cell, *sources, journal=journal)

    def untrained_baselines(self, job: Job) -> list[Job]:
        """For each seed that the cell still lacks, a job that runs neither its rule nor method."""
        if "accuracy" not in job.measures or job.demands.continues_dense:
            return []
        cell, known = baseline_of(job.cell), self.known(job)
        baseline = replace(
            job,
            measures=frozenset({"accuracy"}),
            plugins={k: v for k, v in job.plugins.items() if k == "model"},
        )
        lacking: list[tuple[int, ...]] = [
            (seed,) for seed in cell.recipe.seeds if not known.has_every_budget(cell, seed)
        ]
        searched = all(known.find(cell, variant) for variant in search_of(cell.recipe))
        if cell.recipe.tune and (lacking or not searched):  # the first seed chooses for all
            lacking = [cell.recipe.seeds]
        return [
            replace(baseline, cell=replace(cell, recipe=replace(cell.recipe, seeds=seeds)))
            for seeds in lacking
        ]

    def record(self, job: Job, outcome: Record | WorkerDied) -> Record:
        """The record for a call's outcome. Later calls get its trainings."""
        if isinstance(outcome, WorkerDied):
            environment = self._environment
            if self._options.slurm:  # the node never said what it is
                environment = replace(environment, cpu="unknown", isa=None)
            outcome = Record(job.cell, "error", environment, str(outcome))
        self._trained[job.layout_key].add_record(outcome)
        choice = self.layouts.of(job)
        if choice and not choice.layout and outcome.layout:  # it has run after all
            self.layouts.settle(job, choice := Choice(outcome.layout, timed=False))
        return replace(
            outcome,
            layout_timed=choice.timed if choice and outcome.layout else None,
        )

    def _call(self, function: Callable[..., Any], job: Job, *args: Any) -> Call:
        """Watched, since the default limit is renewed by each training step."""
        preload = partial(_load_data, job, self._environment.threads) if job.task.preloads else None
        log = self._folder and self._folder / PROGRESS_FILE
        return Call(job, _watched, (log, function, job, *args), self._limit(job), preload)

    def _limit(self, job: Job) -> Limit | None:
        seconds = self._options.timeout
        if seconds is None:
            return _STALLED if job.task.takes_steps else None
        return Limit(seconds, f"The cell ran past --timeout {seconds}.") if seconds else None


def _load_data(job: Job, threads: int) -> None:
    """The last set stays loaded, so a folder is not decoded again for each cell."""
    torch.set_num_threads(threads)
    job.workload()


def _machine(environment: Environment) -> tuple[object, ...]:
    return environment.cpu, environment.threads, environment.versions.get("torch")


def _watched(log: Path | None, function: Callable[..., Any], job: Job, *args: Any) -> Any:
    with (
        register_optimizer_step_post_hook(lambda *_: report_progress()),
        progress_logged(log, printable(job.cell.task or job.cell.model)),
    ):
        return function(job, *args)


def _run_on_a_node(job: Job, layout: Layout | None, known: Trainings, where: Environment) -> Record:
    return run_cell(job, layout, known, on_this_machine(where))
