"""A child process to run cells in, so that a crash or the out-of-memory killer costs one cell."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_EXIT_SECONDS = 10  # for a child that has closed its pipe to finish dying


class WorkerDied(Exception):
    """The child ended in the middle of a call."""


class Worker:
    """Runs calls in one child, which is kept between calls and replaced once it has died."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        self._child = process, pipe = self._child or _spawn()
        try:
            pipe.send((function, args))
            return pipe.recv()
        except (EOFError, ConnectionError):
            process.join(_EXIT_SECONDS)
            self.close()
            raise WorkerDied(_cause_of_death(process.exitcode or 0)) from None

    def close(self) -> None:
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            pipe.close()


def _spawn() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # OpenMP and CUDA do not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    # The child inherits the ignored signal, so Ctrl-C reaches only the parent, even mid-import.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed child would leak
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            function, args = pipe.recv()
            pipe.send(function(*args))


def _cause_of_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The cell's process exited with code {exit_code}."
    cause = signal.Signals(-exit_code).name
    hint = ", most likely for want of memory: try a smaller batch" if cause == "SIGKILL" else ""
    return f"The cell's process was ended by {cause}{hint}."
