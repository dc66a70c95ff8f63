"""A child process to run cells in, so that a crash, a hang or want of memory costs one cell."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_EXIT_SECONDS = 10  # for a child that has closed its pipe to finish dying
_START_SECONDS = 3600  # for its imports, which do not count against a call's limit
_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 10  # between signs of progress, so that they cost a timed step nothing


class WorkerDied(Exception):
    """The child ended, or was ended, in the middle of a call."""


@dataclass(frozen=True)
class Limit:
    """How long a call may take."""

    seconds: float
    reason: str  # to give when the time is up
    renewed_by_progress: bool = False  # see `report_progress`


class _Progress:
    """What the child sends to say that a call has begun, or is getting on."""


class Worker:
    """Runs calls in one child, which is kept between calls and replaced once it has died."""

    def __init__(self, limit: Limit | None = None) -> None:
        self.limit = limit
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.call_pickled(pickle.dumps((function, args)))

    def call_pickled(self, call: bytes) -> Any:
        """For a parent that only passes a call on, and so need not import what it names."""
        self._child = process, pipe = self._child or _spawn()
        try:
            pipe.send_bytes(call)
            return self._answer(pipe)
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

    def _answer(self, pipe: Connection) -> Any:
        limit, begun, deadline = self.limit, False, monotonic() + _START_SECONDS
        while True:
            if pipe.poll(_POLL_SECONDS):
                if not isinstance(message := pipe.recv(), _Progress):
                    return message
                if limit and (limit.renewed_by_progress or not begun):
                    begun, deadline = True, monotonic() + limit.seconds
            if limit and monotonic() > deadline:
                self.close()
                raise WorkerDied(limit.reason)


@contextmanager
def ctrl_c_ignored() -> Iterator[None]:
    """A child started here inherits this, so Ctrl-C reaches only the parent, even mid-import."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def exit_after(wait: Callable[[], object]) -> None:
    """End this process, whatever it is doing, once `wait` returns."""

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


_parent: Connection | None = None
_reported = 0.0


def report_progress() -> None:
    """Tell the parent that the call is not hanging. Outside a worker it does nothing."""
    global _reported
    if _parent and monotonic() - _reported > _PROGRESS_SECONDS:
        _reported = monotonic()
        _parent.send(_Progress())


def _spawn() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # OpenMP and CUDA do not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    with ctrl_c_ignored():
        process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    global _parent
    _parent, parent = pipe, multiprocessing.parent_process()
    assert parent
    exit_after(parent.join)  # an orphan would share cores with the run that resumes
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed child would leak
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            function, args = pipe.recv()
            pipe.send(_Progress())
            pipe.send(function(*args))


def _cause_of_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The cell's process exited with code {exit_code}."
    cause = signal.Signals(-exit_code).name
    hint = ", most likely for want of memory: try a smaller batch" if cause == "SIGKILL" else ""
    return f"The cell's process was ended by {cause}{hint}."
