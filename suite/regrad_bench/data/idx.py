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

from regrad_bench.data.splits import DataSource, Examples, check_fits_in_memory, default_size
from regrad_bench.errors import UserError

FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_])?(?P<split>train|t10k|test)[-_](?P<kind>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
DIMENSIONS = {"images": 3, "labels": 1}
UNSIGNED_BYTE = 0x08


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
    return DataSource(label, default_size(_check_headers(pairs)), lambda size: _read(pairs))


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
    """Check that the files agree and fit in memory, and give the images' shorter side."""
    _, *train_pixels = _shape(pairs["train"][0], "images")
    total = 0
    for images, labels in pairs.values():
        count, *pixels = _shape(images, "images")
        total += count * math.prod(pixels)
        check_fits_in_memory(
            f"By its header, {images}", total, "The file is damaged, or too large to use whole."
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


def _read(pairs: dict[str, tuple[Path, Path]]) -> dict[str, Examples]:
    parts = {
        split: Examples(_array(images, "images")[:, None], _array(labels, "labels"))
        for split, (images, labels) in pairs.items()
    }
    if "test" in parts and len(extra := np.setdiff1d(parts["test"].labels, parts["train"].labels)):
        raise UserError(f"{pairs['test'][1]} has the label {extra[0]}, but no training image does.")
    return parts


def _shape(path: Path, kind: str) -> tuple[int, ...]:
    with _open(path, kind) as (shape, _):
        return shape


def _array(path: Path, kind: str) -> np.ndarray:
    with _open(path, kind) as (shape, file):
        expected = math.prod(shape)
        content = file.read(expected + 1)
    if len(content) != expected:
        problem = "is cut short" if len(content) < expected else "is too long"
        raise UserError(f"{path} {problem}: its header promises {expected:,} bytes of {kind}.")
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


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
