"""The user's cache, where a set too large for memory is decoded once for all cells and runs.

An entry is one file: the pixels, the summary, and a footer with the lengths of both. It gets its
name only once it is whole; on NFS and macOS a kill leaves a `.draft`, which is never read. The
entry of a set from code is shared by the workers and goes when the command ends, or after a kill
when the set is next decoded.
"""

import atexit
import logging
import os
import secrets
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import PIL
import torchvision
from filelock import FileLock

from regrad_bench.core.atomic_write import atomic_write
from regrad_bench.data.decoding import Summary
from regrad_bench.errors import UserError

FORMAT = 2  # raise it with any change to an entry's layout, or to how images are decoded or split
DAYS_KEPT_UNUSED = 30
_FOOTER = struct.Struct("<QQ")
_ADVICE = "Free some space, choose a smaller --size, or set XDG_CACHE_HOME to another disk."


class Origin(NamedTuple):
    """Digests of where a set's files are, and of the state that they are in."""

    place: str
    state: str


class Entry(NamedTuple):
    file: BinaryIO
    summary: Summary


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regrad" / name


def origin_of(folder: Path, files: Iterable[str | Path]) -> Origin:
    """It changes when one of the files, all of them below `folder`, is edited, moved or removed."""
    state = blake2b(f"{FORMAT} {PIL.__version__} {torchvision.__version__}".encode(), digest_size=8)
    for file in files:
        stat = os.stat(file)  # noqa: PTH116
        name = str(file).removeprefix(f"{folder}/")  # the same however the folder was typed
        state.update(ascii((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return Origin(_digest(folder.resolve()), state.hexdigest())


@cache
def command_token() -> str:
    """Stands for the state of a set from code, which is taken not to change while a command runs.

    Only the command's own process calls this. What is decoded under the token goes when it ends.
    """
    token = secrets.token_hex(8)
    atexit.register(_remove_entries, token)
    return token


def origin_in_command(source: str, token: str) -> Origin:
    return Origin(_digest(source), token)


def has_entry(origin: Origin) -> bool:
    """Whether these very files have been decoded, at any size."""
    return any(cache_folder("decoded").glob(f"{origin.place}-{origin.state}-*.pixels"))


def find_entry(origin: Origin, size: int) -> Entry | None:
    """None if there is no whole entry. The caller closes its file."""
    path = _path(origin, size)
    with suppress(OSError, msgspec.DecodeError), ExitStack() as unless_whole:
        file = unless_whole.enter_context(path.open("rb"))
        footer_start = file.seek(-_FOOTER.size, os.SEEK_END)
        pixel_bytes, summary_bytes = _FOOTER.unpack(file.read())
        if pixel_bytes + summary_bytes == footer_start:
            file.seek(pixel_bytes)
            summary = msgspec.msgpack.decode(file.read(summary_bytes), type=Summary)
            with suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            unless_whole.pop_all()
            return Entry(file, summary)
    return None


def write_entry(
    what: str, origin: Origin | None, size: int, num_bytes: int, fill: Callable[[BinaryIO], Summary]
) -> Entry:
    """Let `fill` write the pixels. Without an origin, the entry lasts only while it is open."""
    folder = cache_folder("decoded")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            if origin:
                # Of the cells that start together, one decodes and the others wait for it.
                held.enter_context(FileLock(folder / f"{origin.place}-{size}.lock"))
                if entry := find_entry(origin, size):
                    return entry
                _path(origin, size).unlink(missing_ok=True)  # a damaged one
            _remove_stale(folder, origin, size)
            path = _path(origin, size) if origin else None
            with atomic_write(path) if path else tempfile.TemporaryFile(dir=folder) as file:
                _check_room(what, folder, num_bytes)
                logging.getLogger(__name__).warning(
                    f"Decoding {what} into {folder} ({num_bytes / 2**30:,.1f} GiB), to stream them."
                )
                summary = fill(file)
                summary_bytes = file.write(msgspec.msgpack.encode(summary))
                file.write(_FOOTER.pack(num_bytes, summary_bytes))
                file.flush()
                return Entry(os.fdopen(os.dup(file.fileno()), "rb"), summary)
    except OSError as error:
        raise UserError(f"Cannot keep {what} in {folder}: {error.strerror}. {_ADVICE}") from error


def _digest(place: str | Path) -> str:
    return blake2b(os.fsencode(place), digest_size=8).hexdigest()


def _remove_entries(state: str) -> None:
    with suppress(OSError):
        for path in cache_folder("decoded").glob(f"*-{state}-*"):
            path.unlink()


def _path(origin: Origin, size: int) -> Path:
    return cache_folder("decoded") / f"{origin.place}-{origin.state}-{size}.pixels"


def _remove_stale(folder: Path, origin: Origin | None, size: int) -> None:
    """Entries and drafts of this set's earlier states, and any that nobody uses."""
    oldest = time.time() - DAYS_KEPT_UNUSED * 24 * 3600
    for path in (*folder.glob("*-*-*.pixels"), *folder.glob("*-*-*.draft")):
        place, state, *_ = path.name.split("-")
        # A draft at another size is under another lock, so it may still be growing.
        idle = path.suffix == ".pixels" or path.stem.endswith(f"-{size}")
        outdated = origin and place == origin.place and state != origin.state and idle
        with suppress(FileNotFoundError):  # another process got there first
            if outdated or path.stat().st_mtime < oldest:
                path.unlink()


def _check_room(what: str, folder: Path, num_bytes: int) -> None:
    if num_bytes > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"Streaming {what} takes {num_bytes / 2**30:,.1f} GiB of disk, "
            f"and {folder} has {free / 2**30:,.1f} GiB free. {_ADVICE}"
        )
