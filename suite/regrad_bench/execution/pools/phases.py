"""The order of a fanned-out run: layouts, what is timed, dense baselines, and the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from regrad_bench.config.options import Options
from regrad_bench.execution.calls import Calls
from regrad_bench.execution.job import Job
from regrad_bench.execution.pools.local import LocalPool
from regrad_bench.execution.pools.pool import Pool
from regrad_bench.execution.pools.slurm import SlurmPool
from regrad_bench.execution.resuming import SCRATCH_PREFIX
from regrad_bench.execution.worker import WorkerDied
from regrad_bench.records import Record

_ACCURACY = frozenset({"accuracy"})


def fan_out(
    jobs: Sequence[Job], calls: Calls, options: Options, threads: int, folder: Path
) -> Iterator[Record]:
    """Yield each cell's record as the cell ends. The cluster's nodes must see `folder`."""
    # Pickles can run code, so only those in this new folder, which no one else can open, are read.
    with TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=folder.absolute(), ignore_cleanup_errors=True
    ) as scratch:
        pool = (
            SlurmPool(options, threads, Path(scratch))
            if options.slurm
            else LocalPool(options.workers or 1, Path(scratch))
        )
        with closing(pool):
            yield from run_phases(jobs, calls, pool)


def run_phases(jobs: Sequence[Job], calls: Calls, pool: Pool) -> Iterator[Record]:
    deaths = _choose_layouts(jobs, calls, pool)
    yield from (
        calls.record(job, deaths[job.layout_key]) for job in jobs if job.layout_key in deaths
    )
    jobs = [job for job in jobs if job.layout_key not in deaths]

    # Training needs no quiet machine, so a timed cell leaves it for later. Parts are told apart by
    # id: cells can be equal, and their settings have no hash.
    parts = [(_timed_part(job), job) for job in jobs if "speed" in job.measures]
    whole = {id(part): job for part, job in parts}
    untimed = [job for job in jobs if "speed" not in job.measures]
    timed: dict[int, Record] = {}
    for call, outcome in pool.run((calls.for_cell(part) for part, _ in parts), timed=True):
        record, job = calls.record(call.job, outcome), whole[id(call.job)]
        if record.status != "ok" or call.job.measures == job.measures:
            yield record
        else:
            untimed.append(rest := replace(job, measures=_ACCURACY))
            timed[id(rest)] = record

    baselines = _shared_baselines(untimed, calls)
    for call, outcome in pool.run(map(calls.for_cell, baselines), timed=False):
        calls.record(call.job, outcome)  # if it failed, each cell tries for itself and says why

    for call, outcome in pool.run(map(calls.for_cell, untimed), timed=False):
        record = calls.record(call.job, outcome)
        if first := timed.get(id(call.job)):
            record = replace(
                first,
                status=record.status,
                reason=record.reason,
                accuracy=record.accuracy,
                traceback=record.traceback,
            )
        yield record


def _choose_layouts(jobs: Sequence[Job], calls: Calls, pool: Pool) -> dict[object, WorkerDied]:
    """Gives the deaths by `layout_key`: there, not even a dense step could be taken."""
    layouts = calls.layouts
    deaths: dict[object, WorkerDied] = {}
    undecided = {job.layout_key: job for job in reversed(jobs) if not layouts.of(job)}.values()
    for timed in (True, False):
        some = [calls.for_layout(job) for job in undecided if layouts.needs_timing(job) == timed]
        for call, outcome in pool.run(some, timed=timed):
            if isinstance(outcome, WorkerDied):
                deaths[call.job.layout_key] = outcome
            else:
                layouts.settle(call.job, outcome)
    return deaths


def _timed_part(job: Job) -> Job:
    """A cell that goes on from trained weights also times those, so it stays whole."""
    return job if job.demands.continues_dense else replace(job, measures=job.measures - _ACCURACY)


def _shared_baselines(jobs: Sequence[Job], calls: Calls) -> list[Job]:
    """The dense trainings that several cells want, or that must be kept from a plug-in."""
    wanted: dict[object, list[Job]] = defaultdict(list)
    apart = set()
    for job in jobs:
        for baseline in calls.untrained_baselines(job):
            wanted[key := (job.layout_key, repr(baseline.cell))].append(baseline)
            if job.rule_plugin:
                apart.add(key)
    return [first for key, (first, *others) in wanted.items() if others or key in apart]
