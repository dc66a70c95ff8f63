"""From a data set that has been found to its three splits: in memory, or else streamed."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import torch
from torch import Tensor

from regrad_bench.data.cache import Entry, Origin, find_entry, write_entry
from regrad_bench.data.decoding import Summary, decode, stored_shape
from regrad_bench.data.on_disk import ImagesOnDisk
from regrad_bench.data.splits import Data, Examples, Split, three_splits
from regrad_bench.data.streams import Stream, stream_of
from regrad_bench.errors import UserError

MEMORY_VARIABLE, DEFAULT_MEMORY_GIB = "REGRAD_DATA_MEMORY_GIB", 2
MAX_IMAGES = 50_000_000  # their labels and order stay in memory


@dataclass(frozen=True)
class DataSource:
    """A data set that has been found but not yet read.

    `read(size)` gives the "train" split, and "validation" and "test" where the set has them.
    It may shrink its images to `size`, but need not.
    """

    label: str
    native_size: int
    read: Callable[[int], Mapping[str, Examples | Stream]]
    origin: Origin | None = None  # where its files tell when it changes, so that it can be cached
    check: Callable[[], object] = lambda: None  # names the faults that show without loading it

    def training_images(self) -> int:
        """Before any are held out. A folder's are not decoded."""
        train = self.read(self.native_size)["train"]
        return train.count if isinstance(train, Stream) else len(train.labels)

    def class_sizes(self) -> list[int]:
        """The `training_images` of each class."""
        return list(Counter(self.read(self.native_size)["train"].labels).values())

    def load(self, size: int) -> Data:
        if size < 1:
            raise UserError(f"The image size must be at least 1 px, not {size}.")
        if self.origin and (entry := find_entry(self.origin, size)):
            with entry.file:
                if not _fits_in_memory(len(entry.summary.labels), entry.summary.shape):
                    return self._streamed(entry, size)
        streams = {
            name: part if isinstance(part, Stream) else stream_of(f"{self.label}, {name}", part)
            for name, part in self.read(size).items()
        }
        counts = {name: stream.count for name, stream in streams.items()}
        total, shape = sum(counts.values()), stored_shape(streams["train"].shape, size)
        check_count(self.label, total)
        rows = three_splits(counts, self.label)
        if _fits_in_memory(total, shape):
            return self._in_memory(streams, rows, shape, size)

        def fill(file: BinaryIO) -> Summary:
            def append(_: slice, images: Tensor) -> None:
                file.write(images.contiguous().numpy().data)

            return decode(self.label, streams, size, rows["train"], append)

        what = f"the {total:,} images of {self.label} at {shape[-1]} px"
        entry = write_entry(what, self.origin, size, total * math.prod(shape), fill)
        with entry.file:
            return self._streamed(entry, size)

    def _in_memory(
        self, streams: dict[str, Stream], rows: dict[str, Tensor], shape: tuple[int, ...], size: int
    ) -> Data:
        # Each image goes straight to its place in its split, so the set is never copied.
        places = torch.cat(list(rows.values())).argsort()
        images = torch.empty((len(places), *shape), dtype=torch.uint8)

        def put(chunk_rows: slice, chunk: Tensor) -> None:
            images[places[chunk_rows]] = chunk

        summary = decode(self.label, streams, size, rows["train"], put)
        parts = images.split([len(each) for each in rows.values()])
        return _data(dict(zip(rows, parts, strict=True)), rows, summary, size)

    def _streamed(self, entry: Entry, size: int) -> Data:
        file, summary = entry
        rows = three_splits(summary.counts, self.label)
        images = {name: ImagesOnDisk(file.fileno(), summary.shape, rows[name]) for name in rows}
        return _data(images, rows, summary, size)


def check_count(label: str, count: int) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{label} has {count:,} images, and the limit is {MAX_IMAGES:,}.")


def _fits_in_memory(count: int, shape: tuple[int, ...]) -> bool:
    text = os.environ.get(MEMORY_VARIABLE) or DEFAULT_MEMORY_GIB
    try:
        return count * math.prod(shape) <= float(text) * 2**30
    except ValueError:
        raise UserError(f"{MEMORY_VARIABLE} must be a number, as in 0.5, not {text!r}.") from None


def _data(
    images: Mapping[str, Tensor | ImagesOnDisk],
    rows: dict[str, Tensor],
    summary: Summary,
    size: int,
) -> Data:
    labels = torch.tensor(summary.labels)
    mean, std = (
        torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
        for values in (summary.mean, summary.std)
    )
    splits = {
        name: Split(images[name], labels[own], size, mean, std, own) for name, own in rows.items()
    }
    return Data(
        **splits,
        channels=len(mean),
        num_classes=int(labels.max()) + 1,
        size=size,
        digest=summary.digest,
    )
