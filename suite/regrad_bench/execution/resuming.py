"""Going on with a run in its own folder."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

from regrad_bench.core.atomic_write import atomic_write, draft_of, sync_names
from regrad_bench.errors import UserError
from regrad_bench.execution.job import Job
from regrad_bench.records import MEASURES, RECORDS_FILE, Record, read_lines

LATEST = Path("results", "latest")
LOCK_FILE = ".lock"
SCRATCH_PREFIX = ".workers-"
SET_ASIDE = "outdated"  # a run inside the run, for measurements that no longer stand

Line = tuple[bytes, Record]
Changes = Callable[[Job, Record], list[str]]
"""What has changed, in words, since a record of this job was made."""


@dataclass(frozen=True)
class Stored:
    """A folder's lines, sorted."""

    kept: Sequence[Line] = ()
    aside: Sequence[Line] = ()
    changes: Sequence[list[str]] = ()  # of each record that is now found to be outdated

    @property
    def records(self) -> list[Record]:
        return [record for _, record in self.kept]


@dataclass(frozen=True)
class Progress:
    """How far a grid has come."""

    done: list[Job]
    left: list[Job]
    finished: list[tuple[Job, Record]]  # also those that lack a measure, whose jobs are left
    notes: Sequence[str] = ()  # why results that the user may count on are not taken
    reused: Sequence[Record] = ()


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


def finished_records(folder: Path, jobs: Sequence[Job], changes: Changes) -> Stored:
    """What `resumed` would give or refuse, with nothing written."""
    with _explained(folder):
        _check_is_empty_or_a_run(folder)
        return _sort_lines(folder, jobs, changes)


@contextmanager
def resumed(folder: Path, jobs: Sequence[Job], changes: Changes) -> Iterator[Stored]:
    """Hold the folder against other writers, and give the records of its finished cells.

    Their lines stay byte for byte. A torn last line and cells that ended in an error are dropped,
    so that they run again. So do cells with `changes`, whose records are set aside.
    """
    with ExitStack() as held:
        with _explained(folder):
            _check_is_empty_or_a_run(folder)  # a folder of other files gets not even a lock
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / LOCK_FILE, blocking=False))
            _check_is_writable(folder)
            stored = _sort_lines(folder, jobs, changes)
            _clear_leftovers(folder)
            _store(folder, stored.kept, stored.aside)
        try:
            yield stored
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"Cannot write the run: {error.strerror}. Its finished cells are safe. "
                "Make room, and resume it."
            ) from error


def drop_replaced(folder: Path) -> None:
    """Remove the records of cells that have since been finished with more measures."""
    lines = read_lines(folder)[0]
    verdicts = _verdicts(lines)
    last = {_key(lines[at][1]): at for at in verdicts}
    kept = [line for at, line in enumerate(lines) if at >= last.get(_key(line[1]), at)]
    _store(folder, kept, [*_lines(folder / SET_ASIDE), *_unique_measures(lines, kept)])


def _check_is_empty_or_a_run(folder: Path) -> None:
    names = {each.name for each in folder.iterdir()} if folder.exists() else set()
    if names - {LOCK_FILE} and RECORDS_FILE not in names:
        raise UserError(
            f"{folder} is neither empty nor a run, and no run starts in a folder that is "
            "not empty. Pick another."
        )


def _check_is_writable(folder: Path) -> None:
    """Now, and not when the first cell has ended."""
    TemporaryFile(dir=folder).close()
    (folder / RECORDS_FILE).open("ab").close()


def _sort_lines(folder: Path, jobs: Sequence[Job], changes: Changes) -> Stored:
    by_cell, lines = {repr(job.cell): job for job in jobs}, _lines(folder)
    finished = [lines[at] for at in _verdicts(lines)]
    for cell in (record.cell for _, record in finished if _key(record) not in by_cell):
        raise UserError(
            f"{folder} holds a run with other settings ({cell.model} on {cell.data}, "
            f"{cell.rule}). Give the same flags as then, or another --out."
        )
    if finished and len(by_cell) < len(jobs):
        raise UserError(
            f"Cannot resume {folder}: the grid has two files or folders of one name, which records "
            "do not tell apart. Rename one, and give another --out."
        )

    def changes_of(line: Line) -> list[str]:
        return changes(by_cell[_key(line[1])], line[1])

    kept: dict[str, Line] = {}
    for line in finished:
        if not changes_of(line):
            kept.pop(_key(line[1]), None)  # the run was killed before it came to `drop_replaced`
            kept[_key(line[1])] = line
    outdated = [line for line in finished if changes_of(line)]
    earlier = _lines(folder / SET_ASIDE)
    for line in reversed(earlier):  # a change may have been undone
        key = _key(line[1])
        if line[1].status == "ok" and key in by_cell and key not in kept and not changes_of(line):
            kept[key] = line
    current = list(kept.values())
    aside = [*earlier, *outdated, *_unique_measures(lines, current)]
    return Stored(current, aside, [changes_of(line) for line in outdated])


def _lines(folder: Path) -> list[Line]:
    return read_lines(folder)[0] if (folder / RECORDS_FILE).exists() else []


def _key(record: Record) -> str:
    return repr(record.cell)


def _verdicts(lines: Sequence[Line]) -> list[int]:
    """Which lines finish their cell. Once it was `ok`, `unsupported` is a failed try at more."""
    passed, verdicts = set(), []
    for at, (_, record) in enumerate(lines):
        if record.status == "ok":
            passed.add(_key(record))
        if record.status in ("ok", "wrong") or (
            record.status == "unsupported" and _key(record) not in passed
        ):
            verdicts.append(at)
    return verdicts


def _unique_measures(lines: Iterable[Line], kept: Iterable[Line]) -> list[Line]:
    """The lines with a measure that the kept records of their cell do not have."""
    held = {(_key(record), name) for _, record in kept for name in _measures_of(record)}
    return [
        (line, record)
        for line, record in lines
        if any((_key(record), name) not in held for name in _measures_of(record))
    ]


def _measures_of(record: Record) -> frozenset[str]:
    return frozenset(name for name in MEASURES if getattr(record, name))


def _clear_leftovers(folder: Path) -> None:
    draft_of(folder / RECORDS_FILE).unlink(missing_ok=True)
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def _store(folder: Path, kept: Sequence[Line], aside: Sequence[Line]) -> None:
    """A line is in its new place before it leaves the old one."""
    current, others = [line for line, _ in kept], dict.fromkeys(line for line, _ in aside)
    if others:
        (folder / SET_ASIDE).mkdir(exist_ok=True)
        _rewrite(folder / SET_ASIDE, others)
    _rewrite(folder, current)
    if others:
        restored = set(current)
        _rewrite(folder / SET_ASIDE, (line for line in others if line not in restored))


def _rewrite(folder: Path, lines: Iterable[bytes]) -> None:
    """Leave just these lines in the records. Cut short at any point, it loses none of them."""
    path = folder / RECORDS_FILE
    if not path.exists():
        path.touch()
    sync_names(folder)
    before, after = path.read_bytes(), b"".join(lines)
    if not before.startswith(after):
        with atomic_write(path) as file:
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
        culprit = f"{RECORDS_FILE}: " if str(error.filename).endswith(RECORDS_FILE) else ""
        raise UserError(f"Cannot keep a run in {folder}: {culprit}{error.strerror}.") from error
