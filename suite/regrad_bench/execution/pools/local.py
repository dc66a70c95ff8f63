"""Workers on this machine."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from time import sleep
from typing import Any

import submitit

from regrad_bench.execution.calls import Call
from regrad_bench.execution.isolation import worker
from regrad_bench.execution.pools.pool import Outcomes, Pool, outcome_of
from regrad_bench.execution.pools.supervisor import supervise_locally
from regrad_bench.execution.worker import Limit, ctrl_c_ignored

_NO_LIMIT_MINUTES = 10**7  # submitit's own is two minutes; the supervisor keeps ours


class LocalPool(Pool):
    poll_seconds = 0.1

    def __init__(self, workers: int, folder: Path) -> None:
        super().__init__(workers)
        self._executor = submitit.LocalExecutor(folder)
        self._executor.update_parameters(timeout_min=_NO_LIMIT_MINUTES)
        # Jobs end when this lock is let go, as it is even by `kill -9`.
        self._lifeline = (folder / "lifeline").open("wb")
        fcntl.flock(self._lifeline, fcntl.LOCK_EX)

    def run(self, calls: Iterable[Call], *, timed: bool) -> Outcomes:
        if not timed:
            yield from super().run(calls, timed=False)
            return
        with closing(worker):  # one at a time, so one server does for all
            for call in calls:
                yield call, call.run_in(worker)

    def close(self) -> None:
        self._lifeline.close()
        while not all(job.done() for job in self._running):
            sleep(self.poll_seconds)

    def _ended(self) -> list[tuple[submitit.Job[Any], Any]]:
        return [(job, outcome_of(job)) for job in self._running if job.done()]

    def _submit(self, call: bytes, limit: Limit | None, timed: bool) -> submitit.Job[Any]:
        lifeline, gpus = Path(self._lifeline.name), os.environ.get("CUDA_VISIBLE_DEVICES")
        with ctrl_c_ignored():
            return self._executor.submit(supervise_locally, lifeline, gpus, call, limit)
