"""Going on with a run in its own folder."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from regrad_bench.errors import UserError
from regrad_bench.jobs import MEASURES, Job
from regrad_bench.records import RECORDS_FILE, Record, read_lines
from regrad_bench.whole_file import draft_of, named_when_whole, sync_names

LATEST = Path("results", "latest")
LOCK_FILE = ".lock"
SCRATCH_PREFIX = ".workers-"


@dataclass(frozen=True)
class Progress:
    """How far a grid has come."""

    done: list[Job]
    left: list[Job]
    finished: list[tuple[Job, Record]]  # also those that lack a measure, whose jobs are left


def progress_of(jobs: Sequence[Job], records: Iterable[Record]) -> Progress:
    by_cell = {repr(record.cell): record for record in records}
    progress = Progress([], [], [])
    for job in jobs:
        if (record := by_cell.get(repr(job.cell))) is None:
            progress.left.append(job)
            continue
        progress.finished.append((job, record))
        measured = _measures_of(record)
        if record.status != "ok" or job.measures <= measured:
            progress.done.append(job)
        else:  # its new record replaces the old, and so must hold no less
            progress.left.append(replace(job, measures=job.measures | measured))
    return progress


def new_folder() -> Path:
    """For a run that was given none: named for the time, and no other run's."""
    stamp, attempts = f"{datetime.now():%Y-%m-%d_%H%M%S}", count(1)
    folder = LATEST / stamp
    with _explained(LATEST):
        LATEST.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = LATEST / f"{stamp}_{next(attempts)}"


def finished_records(folder: Path, jobs: Sequence[Job]) -> list[Record]:
    """What `resumed` would give or refuse, with nothing written."""
    with _explained(folder):
        _check_is_empty_or_a_run(folder)
        return [record for _, record in _finished_lines(folder, jobs)]


@contextmanager
def resumed(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Record]]:
    """Hold the folder against other writers, and give the records of its finished cells.

    Their lines stay byte for byte. A torn last line and cells that ended in an error are dropped,
    so that they run again.
    """
    with ExitStack() as held:
        with _explained(folder):
            _check_is_empty_or_a_run(folder)  # a folder of other files gets not even a lock
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / LOCK_FILE, blocking=False))
            kept = _finished_lines(folder, jobs)
            _clear_leftovers(folder)
            _rewrite(folder, (line for line, _ in kept))
        try:
            yield [record for _, record in kept]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"Cannot write the run: {error.strerror}. Its finished cells are safe. "
                "Make room, and resume it."
            ) from error


def drop_replaced(folder: Path) -> None:
    """Remove the records of cells that have since been finished with more measures."""
    lines, _ = read_lines(folder)
    last = {repr(record.cell): at for at, (_, record) in enumerate(lines) if _is_finished(record)}
    _rewrite(
        folder,
        (line for at, (line, each) in enumerate(lines) if at >= last.get(repr(each.cell), at)),
    )


def _check_is_empty_or_a_run(folder: Path) -> None:
    names = {each.name for each in folder.iterdir()} if folder.exists() else set()
    if names - {LOCK_FILE} and RECORDS_FILE not in names:
        raise UserError(
            f"{folder} is neither empty nor a run, and no run starts in a folder that is "
            "not empty. Pick another."
        )


def _finished_lines(folder: Path, jobs: Sequence[Job]) -> list[tuple[bytes, Record]]:
    if not (folder / RECORDS_FILE).exists():
        return []
    cells = {repr(job.cell) for job in jobs}
    kept: dict[str, tuple[bytes, Record]] = {}
    for line, record in read_lines(folder)[0]:
        if not _is_finished(record):
            continue
        if (key := repr(cell := record.cell)) not in cells:
            raise UserError(
                f"{folder} holds a run with other settings ({cell.model} on {cell.data}, "
                f"{cell.rule}). Give the same flags as then, or another --out."
            )
        kept.pop(key, None)  # the run was killed before it came to `drop_replaced`
        kept[key] = line, record
    if kept and len(cells) < len(jobs):
        raise UserError(
            f"Cannot resume {folder}: the grid has two files or folders of one name, which records "
            "do not tell apart. Rename one, and give another --out."
        )
    return list(kept.values())


def _is_finished(record: Record) -> bool:
    return record.status != "error"


def _measures_of(record: Record) -> frozenset[str]:
    return frozenset(name for name in MEASURES if getattr(record, name))


def _clear_leftovers(folder: Path) -> None:
    draft_of(folder / RECORDS_FILE).unlink(missing_ok=True)
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def _rewrite(folder: Path, lines: Iterable[bytes]) -> None:
    """Leave just these lines in the records. Cut short at any point, it loses none of them."""
    path = folder / RECORDS_FILE
    if not path.exists():
        path.touch()
    sync_names(folder)
    before, after = path.read_bytes(), b"".join(lines)
    if not before.startswith(after):
        with named_when_whole(path) as file:
            file.write(after)
    elif before != after:
        os.truncate(path, len(after))  # needs no room


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise UserError(f"Another run is writing to {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot keep a run in {folder}: {error.strerror}.") from error
