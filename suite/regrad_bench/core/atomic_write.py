"""Writing a file so that it is there whole or not at all."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` when the block ends well. One writer at a time.

    Until then it has no name, so even `kill -9` frees its space. Where the system cannot do that
    (NFS, macOS), it is a draft, which the next attempt overwrites.
    """
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    unnamed = _open_unnamed(path.parent)
    try:
        with unnamed or draft.open("w+b") as file:
            yield file
            file.flush()
            if unnamed:
                os.fsync(file.fileno())  # the long wait, while a kill still leaves nothing
                # Only with a dir_fd does Python follow the link; the absolute path ignores it.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            move_into_place({draft: path})
    finally:
        draft.unlink(missing_ok=True)


def move_into_place(drafts: Mapping[Path, Path]) -> None:
    """Give each finished draft its name, but none before all of them are on the disk."""
    for draft in drafts:  # a network disk may say only now that it is full
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
    for draft, path in drafts.items():
        draft.replace(path)
    for folder in {path.parent for path in drafts.values()}:
        sync_names(folder)


def draft_of(path: Path) -> Path:
    return path.with_suffix(".draft")


def sync_names(folder: Path) -> None:
    """Or a power cut could undo a file's new name. Not every file system can sync a folder."""
    with suppress(OSError), ExitStack() as opened:
        opened.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None
