"""Tracebacks, which stay on this machine. A record keeps only the last line of one."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from regrad_bench.data.cache import cache_folder
from regrad_bench.records import Record

LOG_FILE = "errors.log"


def log_traceback(folder: Path | None, record: Record) -> Path | None:
    """Add to the run's log, or else to one in the user's cache. None if that cannot be written."""
    path, cell = (folder or cache_folder("logs")) / LOG_FILE, record.cell
    heading = (
        f"{record.environment.started}: {cell.model} on {cell.data}, {cell.rule}, {cell.method}"
    )
    with suppress(OSError):  # the record matters more
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8", opener=partial(os.open, mode=0o600)) as log:
            log.write(f"{heading}\n{record.traceback}\n")
        return path
    return None
