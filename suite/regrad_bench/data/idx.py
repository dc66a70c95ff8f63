"""A folder of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from regrad_bench.data.cache import origin_of
from regrad_bench.data.loading import DataSource
from regrad_bench.data.splits import Examples, default_size
from regrad_bench.data.streams import Stream, chunk_slices
from regrad_bench.errors import UserError

FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_])?(?P<split>train|t10k|test)[-_](?P<kind>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
DIMENSIONS = {"images": 3, "labels": 1}
UNSIGNED_BYTE = 0x08
MAX_IMAGE_PIXELS = 2**28  # an image is read whole


def idx_source(folder: Path, label: str) -> DataSource | None:
    """The IDX files in `folder` or in torchvision's `raw/` below it, if there are any."""
    files = _find(folder)
    if not files:
        return None
    splits = dict.fromkeys(["train", *(split for split, _ in files)])
    for split in splits:
        for kind, dimensions in DIMENSIONS.items():
            if (split, kind) not in files:
                example = f"{'t10k' if split == 'test' else split}-{kind}-idx{dimensions}-ubyte"
                raise UserError(f"{folder} has IDX files, but no {split} {kind} ({example}).")
    pairs = {split: (files[split, "images"], files[split, "labels"]) for split in splits}
    return DataSource(
        label,
        default_size(_check_headers(pairs)),
        lambda size: {split: _stream(*pair) for split, pair in pairs.items()},
        origin_of(folder, files.values()),
    )


def _find(folder: Path) -> dict[tuple[str, str], Path]:
    """The files by (split, kind). Of a gzipped and a plain copy, the plain one."""
    found: dict[tuple[str, str], Path] = {}
    sets = set()
    for pattern in ("*", "raw/*", "*/raw/*"):
        for path in sorted(folder.glob(pattern)):
            if (match := FILE_NAME.fullmatch(path.name)) and path.is_file():
                split = "train" if match["split"].lower() == "train" else "test"
                found.setdefault((split, match["kind"].lower()), path)
                sets.add(str(path.parent / f"{match['prefix'] or ''}*"))
        if found:
            break
    if len(sets) > 1:
        raise UserError(
            f"{folder} holds several IDX data sets ({', '.join(sorted(sets))}). "
            "Pass a folder that holds one."
        )
    return found


def _check_headers(pairs: dict[str, tuple[Path, Path]]) -> int:
    """Check that the files agree, and give the images' shorter side."""
    _, *train_pixels = _shape(pairs["train"][0], "images")
    for images, labels in pairs.values():
        count, *pixels = _shape(images, "images")
        if math.prod(pixels) > MAX_IMAGE_PIXELS:
            raise UserError(
                f"By its header, {images} has images of {pixels[0]}×{pixels[1]} px, and the limit "
                f"is {MAX_IMAGE_PIXELS:,} pixels. The file is most likely damaged."
            )
        (num_labels,) = _shape(labels, "labels")
        if count != num_labels:
            raise UserError(f"{images} has {count} images, but {labels} has {num_labels} labels.")
        if pixels != train_pixels:
            raise UserError(
                f"{images} has images of {pixels[0]}×{pixels[1]} px, "
                f"but the training images are {train_pixels[0]}×{train_pixels[1]}."
            )
    return min(train_pixels)


def _stream(images: Path, labels: Path) -> Stream:
    count, *pixels = _shape(images, "images")
    shape = (1, *pixels)
    both = zip(_chunks(images, "images", shape), _chunks(labels, "labels", shape), strict=True)
    chunks = (Examples(planes[:, None], numbers) for planes, numbers in both)
    numbers = (int(number) for chunk in _chunks(labels, "labels", shape) for number in chunk)
    return Stream(str(labels), count, shape, chunks, numbers)


def _shape(path: Path, kind: str) -> tuple[int, ...]:
    with _open(path, kind) as (shape, _):
        return shape


def _chunks(path: Path, kind: str, image_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    with _open(path, kind) as (shape, file):
        promise = f"its header promises {math.prod(shape):,} bytes of {kind}"
        for part in chunk_slices(shape[0], image_shape):
            chunk = np.empty((part.stop - part.start, *shape[1:]), np.uint8)
            if file.readinto(chunk.reshape(-1).data) < chunk.size:
                raise UserError(f"{path} is cut short: {promise}.")
            yield chunk
        if file.read(1):
            raise UserError(f"{path} is too long: {promise}.")


@contextmanager
def _open(path: Path, kind: str) -> Iterator[tuple[tuple[int, ...], BufferedIOBase]]:
    """The shape in the header, and the file just past it."""
    dimensions = DIMENSIONS[kind]
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(header.size)
            if len(start) < header.size:
                raise UserError(f"{path} is cut short: it ends inside its header.")
            magic, *shape = header.unpack(start)
            if magic != UNSIGNED_BYTE << 8 | dimensions:
                raise UserError(
                    f"{path} is not an IDX file of {kind} as unsigned bytes. "
                    "If it is gzipped, its name must end in .gz."
                )
            if 0 in shape:
                raise UserError(f"{path} holds no {kind}.")
            yield tuple(shape), file
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
