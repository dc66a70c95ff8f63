"""A worker's other end. It imports torch once, and forks a process for each call.

OpenMP's threads and CUDA do not survive a fork, so the server leaves neither running. It never
runs a plug-in, so every call starts from the same state.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import IO, NamedTuple, NoReturn

from regrad_bench.core.paths import start_paths_in
from regrad_bench.core.progress import lock_bars_by_thread

_PROGRESS_SECONDS = 10  # between signs of progress, so that they cost a timed step nothing
_PASSED_ON = {signal.SIGTSTP: signal.SIGSTOP, signal.SIGCONT: signal.SIGCONT}  # Ctrl-Z, and `fg`


class Surroundings(NamedTuple):
    """What a new child of the caller would inherit, which an older server may not have."""

    folder: Path
    variables: dict[str, str]
    import_path: list[str]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(Path.cwd(), dict(os.environ), sys.path)

    def enter(self) -> None:
        start_paths_in(self.folder)
        os.environ.clear()
        os.environ.update(self.variables)
        sys.path[:] = self.import_path
        importlib.invalidate_caches()


class Heartbeat:
    """A call has begun, or is getting on."""


class Forked(NamedTuple):
    group: int


class Ended(NamedTuple):
    exit_code: int
    answer: bytes  # pickled


_caller: Connection | None = None
_reported = 0.0


def report_progress() -> None:
    """Tell the caller that the call is not hanging. Outside a worker it does nothing."""
    global _reported
    if _caller and monotonic() - _reported > _PROGRESS_SECONDS:
        _reported = monotonic()
        _caller.send(Heartbeat())


def when_done(wait: Callable[[], object], then: Callable[[], object]) -> None:
    """Call `then` once `wait` returns, whatever this process is doing."""
    threading.Thread(target=lambda: (wait(), then()), daemon=True).start()


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(group, number)


def serve(pipe: Connection, module: str | None) -> None:
    """`module` is imported before the first call comes."""
    global _caller
    _caller = pipe
    _follow_caller(partial(os._exit, 1))
    if module:
        _leave_cuda_alone()
        with suppress(Exception):  # the caller meets the same fault, and reports it
            importlib.import_module(module)
    with suppress(EOFError, ConnectionError):  # the caller is gone
        while True:
            surroundings, call, pickled_preload = pipe.recv()
            surroundings.enter()
            _leave_cuda_alone()
            function, args = pickle.loads(call)
            preload = pickle.loads(pickled_preload)
            pipe.send(Heartbeat())
            if preload:
                # OpenMP's threads end with the thread that started them. If this fails, the call
                # meets the same fault and reports it.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(preload)
            surroundings.enter()
            pipe.send(_run_forked(partial(function, *args), pipe))


def _leave_cuda_alone() -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for CUDA would start it


def _follow_caller(end: Callable[[], object]) -> None:
    """An orphan would share cores with the run that resumes."""
    caller = multiprocessing.parent_process()
    assert caller
    when_done(caller.join, end)
    lock_bars_by_thread()


def _run_forked(call: Callable[[], object], pipe: Connection) -> Ended:
    # A file, since the processes that a call starts would keep a pipe from ending.
    with tempfile.TemporaryFile() as answer:
        _flush()
        gc.freeze()  # or the fork's first collection would copy all of torch's objects
        if not (child := os.fork()):
            _answer(call, answer, pipe)
        for caught, sent in _PASSED_ON.items():
            signal.signal(caught, lambda *_, sent=sent: signal_group(child, sent))
        _, status = os.waitpid(child, 0)
        for caught in _PASSED_ON:
            signal.signal(caught, signal.SIG_DFL)
        signal_group(child, signal.SIGKILL)  # whatever it has left running
        answer.seek(0)
        return Ended(os.waitstatus_to_exitcode(status), answer.read())


def _answer(call: Callable[[], object], answer: IO[bytes], pipe: Connection) -> NoReturn:
    exit_code = 1
    try:
        os.setsid()
        pipe.send(Forked(me := os.getpid()))
        _follow_caller(partial(signal_group, me, signal.SIGKILL))
        # As in a script of its own, the call may start processes, and choose how.
        multiprocessing.current_process().daemon = False
        multiprocessing.set_start_method(None, force=True)
        pickle.dump(call(), answer)
        answer.flush()
        exit_code = 0
    except SystemExit as exiting:
        exit_code = exiting.code if isinstance(exiting.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(exit_code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # a plug-in may have closed or replaced it
            stream.flush()
