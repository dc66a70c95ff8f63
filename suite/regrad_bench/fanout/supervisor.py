"""What a submitit job runs. It watches a worker of its own, and so imports no torch itself."""

import fcntl
import os
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from regrad_bench.fork_server import when_done
from regrad_bench.worker import Limit, Worker, WorkerDied


def supervise(call: bytes, limit: Limit | None) -> Any:
    """The answer of a pickled call, or else the `WorkerDied`."""
    with closing(Worker(limit)) as worker:
        try:
            return worker.call_pickled(call)
        except WorkerDied as death:
            return death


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
