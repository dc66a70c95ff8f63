"""A process for each call, so that a crash, a hang or a plug-in's side effects cost one cell."""

import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any, TypeVar

from regrad_bench.execution.fork_server import Ended, Forked, Surroundings, serve, signal_group

T = TypeVar("T")

_EXIT_SECONDS = 10  # for a server that has closed its pipe to finish dying
_START_SECONDS = 3600  # for importing torch, which does not count against a call's limit
_POLL_SECONDS = 0.5


class WorkerDied(Exception):
    """The call's process ended, or was ended, before it had an answer."""


@dataclass(frozen=True)
class Limit:
    """How long a call may take."""

    seconds: float
    reason: str  # to give when the time is up
    renewed_by_progress: bool = False  # see `report_progress`


class Worker:
    """Runs each call in a new fork of one server, which is started when it is first needed."""

    def __init__(self, limit: Limit | None = None) -> None:
        self.limit = limit
        # Runs in the server before each call, so what it caches lasts. It must run no plug-in.
        self.preload: Callable[[], object] | None = None
        self._server: tuple[BaseProcess, Connection] | None = None
        self._group: int | None = None  # of the call under way, with the processes that it starts

    def start(self, module: str) -> None:
        """Let the server import this while the caller does something else."""
        self._server = self._server or _spawn(module)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.call_pickled(pickle.dumps((function, args)))

    def call_pickled(self, call: bytes) -> Any:
        """For a parent that only passes a call on, and so need not import what it names."""
        self._server = process, pipe = self._server or _spawn()
        try:
            pipe.send((Surroundings.here(), call, pickle.dumps(self.preload)))
            ended = self._wait(process, pipe)
        except (EOFError, ConnectionError):
            process.join(_EXIT_SECONDS)
            ended = Ended(process.exitcode or 0, b"")
            self.close()
        except BaseException:
            self.close()
            raise
        self._group = None
        if ended.exit_code or not ended.answer:
            raise WorkerDied(_cause_of_death(ended.exit_code))
        return pickle.loads(ended.answer)

    def close(self) -> None:
        if self._group:
            signal_group(self._group, signal.SIGKILL)
            self._group = None
        if self._server:
            process, pipe = self._server
            self._server = None
            process.kill()
            process.join()
            pipe.close()

    def _wait(self, server: BaseProcess, pipe: Connection) -> Ended:
        limit, begun, left = self.limit, False, float(_START_SECONDS)
        while True:
            start = monotonic()
            has_message = pipe.poll(_POLL_SECONDS)
            left -= min(monotonic() - start, 2 * _POLL_SECONDS)  # time spent suspended is free
            if has_message:
                if isinstance(message := pipe.recv(), Ended):
                    return message
                if isinstance(message, Forked):
                    self._group = message.group
                elif limit and (limit.renewed_by_progress or not begun):
                    begun, left = True, limit.seconds
            elif not server.is_alive():  # its fork holds the pipe open
                raise EOFError
            if limit and left < 0:
                raise WorkerDied(limit.reason)


@contextmanager
def ctrl_c_ignored() -> Iterator[None]:
    """A child started here inherits this, so Ctrl-C reaches only the parent, even mid-import."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _spawn(module: str | None = None) -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # this process may have used OpenMP or CUDA
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, module), daemon=True)
    with ctrl_c_ignored():
        process.start()
    theirs.close()
    return process, ours


def _cause_of_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The cell's process exited with code {exit_code}."
    cause = signal.Signals(-exit_code).name
    hint = ", most likely for want of memory: try a smaller batch" if cause == "SIGKILL" else ""
    return f"The cell's process was ended by {cause}{hint}."
