"""Users' code never runs in the command's process, where it could reach every cell, or hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from regrad_bench.errors import UserError
from regrad_bench.execution.worker import Limit, Worker, WorkerDied

T = TypeVar("T")

STALL_SECONDS = 3600

worker = Worker()
"""Planning and then the cells share it, so that a command waits for torch's import only once."""

_timeout: ContextVar[int | None] = ContextVar("timeout", default=None)


@contextmanager
def plugins_limited(timeout: int | None) -> Iterator[None]:
    """In the block, `--timeout` holds for each call of `isolated`."""
    before = _timeout.set(timeout)
    try:
        yield
    finally:
        _timeout.reset(before)
        worker.close()


def isolated(plugin: str | None, function: Callable[..., T], *args: Any) -> T:
    """Call a function, in a process of its own if it runs the `plugin` of that name.

    What it returns must hold none of the plug-in's classes.
    """
    if plugin is None:
        return function(*args)
    worker.limit, worker.preload = _limit(), None
    try:
        answer = worker.call(_answer_or_mistake, function, *args)
    except WorkerDied as death:
        cause = str(death).replace("The cell's", "Its")
        raise UserError(f"{plugin} did not load. {cause}") from None
    if isinstance(answer, UserError):
        raise answer
    return answer


def _limit() -> Limit | None:
    seconds = _timeout.get()
    if seconds is None:
        return Limit(STALL_SECONDS, "It took over an hour. If it needs longer, give --timeout.")
    return Limit(seconds, f"It ran past --timeout {seconds}.") if seconds else None


def _answer_or_mistake(function: Callable[..., T], *args: Any) -> T | UserError:
    try:
        return function(*args)
    except UserError as mistake:
        return UserError(str(mistake))
