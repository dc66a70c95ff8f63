"""A run: its folder, and its cells one after another."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from regrad_bench.cell import run_cell
from regrad_bench.errors import UserError
from regrad_bench.jobs import Job
from regrad_bench.records import RECORDS_FILE, Environment, Layout, Record
from regrad_bench.trainings import Trainings
from regrad_bench.worker import Worker, WorkerDied

LATEST = Path("results", "latest")

_FOLDERS = re.compile(  # of an absolute path
    r"""
    (?<=['"]) /[^'"\n]*/                                   # in quotes, it may have spaces
    | (?: (?<=-[IL]) | (?<![\w.:/)\]]) ) /(?:[^\s/'"]+/)+  # a compiler's, or one that starts a word
    """,
    re.VERBOSE,
)


def claim_folder(out: Path | None) -> Path:
    """Make an empty folder this run's own: `out`, or else a new one named for the time."""
    try:
        folder = out or _new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UserError(f"{folder} is not empty, and a run overwrites nothing. Pick another.")
        (folder / RECORDS_FILE).touch(exist_ok=False)  # of two runs that race, one fails here
    except OSError as error:
        raise UserError(f"Cannot start a run in {out or LATEST}: {error.strerror}.") from error
    return folder


def run_jobs(
    jobs: Iterable[Job], environment: Environment, reused: Sequence[Record] = ()
) -> Iterator[Record]:
    """Yield each cell's record as the cell ends, however it ends."""
    layouts: dict[object, Layout | None] = {}
    # By source, since two folders of images can have one name.
    trainings: dict[str, Trainings] = defaultdict(lambda: Trainings(reused))
    with closing(Worker()) as worker:
        for job in jobs:
            layout, known = layouts.get(job.layout_key), trainings[job.source]
            try:
                record = worker.call(run_cell, job, layout, known, environment)
            except WorkerDied as death:
                record = Record(job.cell, "error", environment, str(death))
            layouts[job.layout_key] = record.layout or layout
            known.add_record(record)
            yield replace(record, reason=without_paths(record.reason, job))


def without_paths(text: str, job: Job) -> str:
    """Cut absolute paths down to their last name: records get shared, and paths are private."""
    if Path(job.source).is_dir():
        text = text.replace(str(Path(job.source).resolve()), job.cell.data)
    return _FOLDERS.sub("", text)


def _new_folder() -> Path:
    LATEST.mkdir(parents=True, exist_ok=True)
    stamp = f"{datetime.now():%Y-%m-%d_%H%M%S}"
    attempts = count(1)
    folder = LATEST / stamp
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = LATEST / f"{stamp}_{next(attempts)}"
