"""Showing the lines that workers add to a run's progress log, where no progress bar can."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PROGRESS_FILE = "progress.log"
_POLL_SECONDS = 1


@contextmanager
def relayed(log: Path, show: Callable[[str], None]) -> Iterator[None]:
    """Each line that is added to the log during the block goes to `show`."""
    ended, shown = threading.Event(), log.stat().st_size if log.is_file() else 0

    def show_new_lines() -> None:
        nonlocal shown
        with suppress(OSError), log.open("rb") as file:  # it is there once a cell has run long
            file.seek(shown)
            for line in file:
                if line.endswith(b"\n"):
                    shown += len(line)
                    show(line.decode(errors="replace").rstrip())

    def follow() -> None:
        while not ended.wait(_POLL_SECONDS):
            show_new_lines()

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        show_new_lines()
