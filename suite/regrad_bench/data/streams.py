"""What a reader gives for one split: its images and labels, a bounded chunk at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from regrad_bench.data.splits import Examples

CHUNK_BYTES = 8 * 2**20
MAX_CHUNK_IMAGES = 1024  # so that a progress bar moves where the images are small


@dataclass(frozen=True)
class Stream:
    name: str  # what a message about its labels calls it
    count: int
    shape: tuple[int, ...]  # of one image, CHW
    chunks: Iterable[Examples]  # read once
    labels: Iterable[int] = ()  # likewise, for whoever needs no pixels


def stream_of(name: str, examples: Examples) -> Stream:
    images, labels = examples
    count, shape = len(images), images.shape[1:]
    chunks = (Examples(images[part], labels[part]) for part in chunk_slices(count, shape))
    return Stream(name, count, shape, chunks, map(int, labels))


def chunk_slices(count: int, shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut `count` images of this shape into chunks."""
    step = max(1, min(MAX_CHUNK_IMAGES, CHUNK_BYTES // math.prod(shape)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
