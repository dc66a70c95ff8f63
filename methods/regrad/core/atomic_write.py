"""Writing a file so that it appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def atomic_write(path: str | PathLike[str]) -> Iterator[Path]:
    """Where to write. The draft replaces `path` if the block ends without an error."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: its folder does not exist")
    with TemporaryDirectory(dir=path.parent, prefix=".regrad-") as folder:
        yield (draft := Path(folder, path.name))
        draft.replace(path)
