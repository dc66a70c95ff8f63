"""A run's cells: one after another, or fanned out."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from regrad_bench.config.options import Options
from regrad_bench.execution.calls import Calls
from regrad_bench.execution.isolation import worker
from regrad_bench.execution.job import Job
from regrad_bench.execution.worker import WorkerDied
from regrad_bench.records import Environment, Record


def run_jobs(
    jobs: Iterable[Job],
    environment: Environment,
    reused: Sequence[Record] = (),
    *,
    options: Options | None = None,
    finished: Sequence[tuple[Job, Record]] = (),
    folder: Path | None = None,
) -> Generator[Record, None, None]:
    """Yield each cell's record as the cell ends, however it ends.

    Trainings are taken from `reused` and `finished`, and layouts from `finished`. Workers keep
    their progress log, trainings and scratch files in `folder`.
    """
    jobs, options = list(jobs), options or Options()
    calls = Calls(jobs, environment, options, reused, finished, folder)
    if options.fans_out:
        from regrad_bench.execution.pools.phases import fan_out  # only this needs submitit

        yield from fan_out(jobs, calls, options, environment.threads, folder or Path())
        return
    with closing(worker):
        for job in jobs:
            yield calls.record(job, _run_job(job, calls))


def _run_job(job: Job, calls: Calls) -> Record | WorkerDied:
    if not calls.layouts.of(job):
        choice = calls.for_layout(job).run_in(worker)
        if isinstance(choice, WorkerDied):
            return choice
        calls.layouts.settle(job, choice)
    if job.rule_plugin and (baselines := calls.untrained_baselines(job)):
        # Other cells take these baselines, so they train where the plug-in was never imported.
        checked = calls.for_cell(replace(job, measures=frozenset())).run_in(worker)
        if isinstance(checked, WorkerDied) or checked.status != "ok":
            return checked
        for baseline in baselines:
            trained = calls.record(baseline, calls.for_cell(baseline).run_in(worker))
            if trained.status != "ok":
                return replace(
                    checked,
                    status=trained.status,
                    reason=trained.reason,
                    traceback=trained.traceback,
                )
    return calls.for_cell(job).run_in(worker)
