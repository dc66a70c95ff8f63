"""The digest of a set's decoded images, remembered for as long as its files are untouched."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from regrad_bench.core.atomic_write import atomic_write
from regrad_bench.data.cache import Origin, cache_folder
from regrad_bench.data.splits import Data


class DataIdentity(NamedTuple):
    digest: str
    channels: int
    num_classes: int

    @classmethod
    def of(cls, data: Data) -> "DataIdentity":
        return cls(data.digest, data.channels, data.num_classes)


def remember(origin: Origin, size: int, data: Data) -> None:
    with suppress(OSError):  # then the set is decoded again
        (path := _path(origin, size)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(msgspec.json.encode((origin.state, DataIdentity.of(data))))


def remembered(origin: Origin, size: int) -> DataIdentity | None:
    with suppress(OSError, msgspec.DecodeError):
        stored = _path(origin, size).read_bytes()
        state, identity = msgspec.json.decode(stored, type=tuple[str, DataIdentity])
        return identity if state == origin.state else None
    return None


def _path(origin: Origin, size: int) -> Path:
    return cache_folder("digests") / f"{origin.place}-{size}.json"
