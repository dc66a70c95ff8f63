"""A run's cells: one after another, or fanned out."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from regrad_bench.isolation import worker
from regrad_bench.jobs import Job
from regrad_bench.options import Options
from regrad_bench.records import Environment, Record
from regrad_bench.tasks import Tasks
from regrad_bench.worker import WorkerDied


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

    Trainings are taken from `reused` and `finished`, and layouts from `finished`. Workers that
    fan out keep their scratch files in `folder`.
    """
    jobs, options = list(jobs), options or Options()
    tasks = Tasks(jobs, environment, options, reused, finished)
    if options.fans_out:
        from regrad_bench.fanout.phases import fan_out  # only this needs submitit

        yield from fan_out(jobs, tasks, options, environment.threads, folder or Path())
        return
    with closing(worker):
        for job in jobs:
            yield tasks.record(job, _run_job(job, tasks))


def _run_job(job: Job, tasks: Tasks) -> Record | WorkerDied:
    if not tasks.layouts.of(job):
        choice = tasks.for_layout(job).run_in(worker)
        if isinstance(choice, WorkerDied):
            return choice
        tasks.layouts.settle(job, choice)
    if job.rule_plugin and (twins := tasks.untrained_twins(job)):
        # Other cells take these twins, so they train where the plug-in was never imported.
        checked = tasks.for_cell(replace(job, measures=frozenset())).run_in(worker)
        if isinstance(checked, WorkerDied) or checked.status != "ok":
            return checked
        for twin in twins:
            trained = tasks.record(twin, tasks.for_cell(twin).run_in(worker))
            if trained.status != "ok":
                return replace(
                    checked,
                    status=trained.status,
                    reason=trained.reason,
                    traceback=trained.traceback,
                )
    return tasks.for_cell(job).run_in(worker)
