"""What a submitit job runs. It watches a worker of its own, and so imports no torch itself."""

import fcntl
import os
import signal
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any

from regrad_bench.execution.fork_server import when_done
from regrad_bench.execution.worker import Limit, Worker, WorkerDied

_SIGNAL_SECONDS = 3  # for the rest of Slurm's signals to arrive


def supervise(call: bytes, limit: Limit | None) -> Any:
    """The answer of a pickled call, or else the `WorkerDied`."""
    with closing(Worker(limit)) as worker:
        try:
            return worker.call_pickled(call)
        except WorkerDied as death:
            return death


def supervise_on_slurm(call: bytes, limit: Limit | None) -> Any:
    """Slurm signals every process of a job that it preempts. That is no death of the cell's own."""
    ended_by_slurm = []
    signal.signal(signal.SIGTERM, lambda *_: ended_by_slurm.append(True))
    outcome = supervise(call, limit)
    if isinstance(outcome, WorkerDied):
        sleep(_SIGNAL_SECONDS)  # submitit requeues the job from its handler
        if ended_by_slurm:
            sys.exit("Slurm ended the job.")  # with no result, so that a requeued job is awaited
    return outcome


def supervise_locally(lifeline: Path, gpus: str | None, call: bytes, limit: Limit | None) -> Any:
    """submitit's local jobs outlive their parent and see no GPU. These do neither."""
    when_done(partial(_wait_for_lock, lifeline), partial(os._exit, 1))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    return supervise(call, limit)


def _wait_for_lock(path: Path) -> None:
    with suppress(FileNotFoundError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
