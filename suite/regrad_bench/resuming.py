"""Going on with a run in its own folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from regrad_bench.errors import UserError
from regrad_bench.jobs import Job
from regrad_bench.records import RECORDS_FILE, Record, decode_record

LOCK_FILE = ".lock"


@contextmanager
def resumed(folder: Path, jobs: Sequence[Job]) -> Iterator[list[Record]]:
    """Hold the folder against other writers, and give the records of its finished cells.

    Their lines stay byte for byte. A torn last line and cells that ended in an error are dropped,
    so that they run again.
    """
    path = folder / RECORDS_FILE
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not path.exists() and any(each.name != LOCK_FILE for each in folder.iterdir()):
                raise UserError(f"{folder} is neither empty nor a run. Pick another.")
            held.enter_context(FileLock(folder / LOCK_FILE, blocking=False))
            finished = _keep_finished(path, jobs)
        except Timeout:
            raise UserError(f"Another run is writing to {folder}.") from None
        except OSError as error:
            raise UserError(f"Cannot keep a run in {folder}: {error.strerror}.") from error
        yield finished


def _keep_finished(path: Path, jobs: Sequence[Job]) -> list[Record]:
    path.touch()
    cells = [job.cell for job in jobs]
    before = path.read_bytes()
    kept: list[tuple[bytes, Record]] = []
    for number, line in enumerate(before.splitlines(keepends=True), start=1):
        if not line.strip() or _is_torn(line):
            continue
        record = decode_record(line, f"{path}, line {number}")
        if record.status == "error":
            continue
        if record.cell not in cells:
            cell = record.cell
            raise UserError(
                f"{path.parent} holds a run with other settings ({cell.model} on {cell.data}, "
                f"{cell.rule}). Give the same flags as then, or another --out."
            )
        kept.append((line if line.endswith(b"\n") else line + b"\n", record))
    if (after := b"".join(line for line, _ in kept)) != before:
        draft = path.with_suffix(".new")
        draft.write_bytes(after)
        draft.replace(path)
    return [record for _, record in kept]


def _is_torn(line: bytes) -> bool:
    """An editor may strip the last newline of a whole record, so that alone does not tell."""
    if not line.endswith(b"\n"):
        try:
            msgspec.json.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return True
    return False
