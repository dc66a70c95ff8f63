"""So many submitit jobs at a time, whatever runs them."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from time import sleep
from typing import Any

import submitit
from submitit.core.utils import UncompletedJobError

from regrad_bench.execution.calls import Call
from regrad_bench.execution.worker import Limit, WorkerDied

Outcomes = Iterator[tuple[Call, Any]]


class Pool(ABC):
    poll_seconds: float

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._running: dict[submitit.Job[Any], Call] = {}

    def run(self, calls: Iterable[Call], *, timed: bool) -> Outcomes:
        """Each call with its outcome, as it ends. A timed one shares its cores with nothing."""
        waiting = iter(calls)
        while True:
            for call in islice(waiting, self._workers - len(self._running)):
                pickled = pickle.dumps((call.function, call.args))
                self._running[self._submit(pickled, call.limit, timed)] = call
            if not self._running:
                return
            sleep(self.poll_seconds)
            for job, outcome in self._ended():
                yield self._running.pop(job), outcome

    @abstractmethod
    def close(self) -> None:
        """End the jobs that still run."""

    @abstractmethod
    def _ended(self) -> list[tuple[submitit.Job[Any], Any]]:
        """The running jobs that have ended by now, with their outcomes."""

    @abstractmethod
    def _submit(self, call: bytes, limit: Limit | None, timed: bool) -> submitit.Job[Any]: ...


def outcome_of(job: submitit.Job[Any]) -> Any:
    try:
        return job.result()
    except UncompletedJobError:
        return death_of(job, "FAILED")


def death_of(job: submitit.Job[Any], state: str) -> WorkerDied:
    # The log goes when the run ends, and its last line is the likeliest to name the cause.
    last_words = (job.stderr() or "").strip().rpartition("\n")[2]
    return WorkerDied(f"The cell's job gave no result ({state}). {last_words}".strip())
