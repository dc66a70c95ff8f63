"""Writing a large file so that it is there whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def named_when_whole(path: Path) -> Iterator[BinaryIO]:
    """A new file that gets its name when the block ends well. One writer at a time.

    Until then it has no name, so even `kill -9` frees its space. Where the system cannot do that
    (NFS, macOS), it is a `.draft`, which the next attempt overwrites.
    """
    draft, unnamed = path.with_suffix(".draft"), _open_unnamed(path.parent)
    try:
        with unnamed or draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                # Only with a dir_fd, which an absolute path ignores, does Python follow the link.
                os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
            else:
                draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b")
    return None
