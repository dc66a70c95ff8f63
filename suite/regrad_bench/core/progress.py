"""Progress, as bars and as lines of a log. A checkout that runs in place may have no tqdm."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any, Self

LOG_SECONDS = 30.0  # between lines, and before the first


@dataclass
class _Log:
    path: Path
    subject: str
    written: float


_log: ContextVar[_Log | None] = ContextVar("log", default=None)


@contextmanager
def progress_logged(path: Path | None, subject: str) -> Iterator[None]:
    before = _log.set(_Log(path, subject, monotonic()) if path else None)
    try:
        yield
    finally:
        _log.reset(before)


def note_progress(text: str) -> None:
    """Say how far the work has come. Only one note in `LOG_SECONDS` is written."""
    if (log := _log.get()) and monotonic() - log.written >= LOG_SECONDS:
        log.written = monotonic()
        with suppress(OSError), log.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{datetime.now():%H:%M:%S} {log.subject}: {text}\n")


class _NoBar:
    def __init__(self, items: Iterable[Any] | None) -> None:
        self._items = items or ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def update(self, count: int = 1) -> None:
        pass

    def write(self, line: str, file: Any = None) -> None:
        print(line, file=file, flush=True)


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """With tqdm's options. It shows only on a terminal."""
    if not find_spec("tqdm"):
        return _NoBar(items)
    from tqdm import tqdm

    return tqdm(items, disable=None, **options)


def lock_bars_by_thread() -> None:
    """tqdm's default lock is a semaphore, which a killed process leaks."""
    if find_spec("tqdm"):
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())
