"""Progress bars. A checkout that runs in place may have no tqdm, and then shows none."""

import threading
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any, Self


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

    def write(self, line: str) -> None:
        print(line, flush=True)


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
