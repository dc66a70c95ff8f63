"""Replacing a report's files together, so that a full disk leaves the last report as it was."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from regrad_bench.core.atomic_write import move_into_place
from regrad_bench.errors import UserError

PREFIX = ".unfinished-report-"


@contextmanager
def staged(folder: Path, replacing: Collection[str] = ()) -> Iterator[Path]:
    """A hidden folder to write in, whose files move to `folder` once all are on the disk.

    Files named in `replacing` are out of date, and go even if nothing takes their place.
    """
    try:
        for left_by_a_kill in folder.glob(f"{PREFIX}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with TemporaryDirectory(prefix=PREFIX, dir=folder) as name:
            yield (stage := Path(name))
            written = [path.name for path in stage.iterdir()]
            move_into_place({stage / each: folder / each for each in written})
            for each in set(replacing).difference(written):
                (folder / each).unlink(missing_ok=True)
    except OSError as error:
        culprit = f"{Path(error.filename2).name}: " if error.filename2 else ""
        raise UserError(
            f"Cannot write the report in {folder}: {culprit}{error.strerror or error}. "
            "The records are unharmed, and `regrad report` draws it from them."
        ) from error
