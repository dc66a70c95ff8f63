"""A folder of images with one subfolder per class, with or without splits above them."""

import random
import statistics
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from regrad_bench.data.splits import DataSource, Examples, check_fits_in_memory, default_size
from regrad_bench.errors import UserError

SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
SIZE_SAMPLE = 32  # images whose median size is the default size

Listing = list[tuple[Path, int]]


def image_folder_source(folder: Path, label: str) -> DataSource | None:
    """The classes of images in `folder`, if there are any."""
    splits = _split_folders(folder)
    by_class = {split: _images_by_class(path) for split, path in splits.items()}
    if not any(files for classes in by_class.values() for files in classes.values()):
        return None
    _check_classes(splits, by_class)
    numbers = {name: number for number, name in enumerate(sorted(by_class["train"]))}
    listings = {split: _shuffled(classes, numbers) for split, classes in by_class.items()}
    side = statistics.median_low(_header(path)[0] for path, _ in listings["train"][:SIZE_SAMPLE])
    return DataSource(label, default_size(side), lambda size: _read(listings, label, size))


def _visible(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name not in JUNK_FOLDERS
    )


def _split_folders(folder: Path) -> dict[str, Path]:
    subfolders = [path for path in _visible(folder) if path.is_dir()]
    splits = {}
    for split, names in SPLIT_FOLDERS.items():
        paths = [path for path in subfolders if path.name.lower() in names]
        if len(paths) > 1:
            raise UserError(f"Both {paths[0]} and {paths[1]} look like the {split} set. Keep one.")
        if paths:
            splits[split] = paths[0]
    if splits and "train" not in splits:
        raise UserError(f"{next(iter(splits.values()))} has no train folder beside it.")
    if splits:
        return splits
    for path in subfolders:
        if any((path / name).is_dir() for name in SPLIT_FOLDERS["train"]):
            raise UserError(f"{path} looks like a data set, not like a class. Pass that folder.")
    return {"train": folder}


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    # macOS and Linux spell the same accented name with different code points.
    return {
        unicodedata.normalize("NFC", path.name): list(_images_below(path))
        for path in _visible(folder)
        if path.is_dir()
    }


def _images_below(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if path.suffix.lower() in SUFFIXES:
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _images_below(path)


def _check_classes(splits: dict[str, Path], by_class: dict[str, dict[str, list[Path]]]) -> None:
    train = by_class["train"]
    if empty := [name for name, files in train.items() if not files]:
        path = splits["train"] / empty[0]
        raise UserError(f"The class folder {path} has no images ({', '.join(FORMATS)}).")
    if len(train) < 2:
        raise UserError(
            f"{splits['train']} needs a subfolder for each of at least two classes, "
            f"and has {', '.join(map(repr, train)) or 'none'}."
        )
    for split, classes in by_class.items():
        present = [name for name, files in classes.items() if files]
        if not present:
            raise UserError(f"{splits[split]} has no class folders with images in them.")
        if extra := [name for name in present if name not in train]:
            raise UserError(
                f"{splits[split]} has classes that {splits['train']} lacks: "
                f"{', '.join(map(repr, extra))}."
            )


def _shuffled(classes: dict[str, list[Path]], numbers: dict[str, int]) -> Listing:
    """A fixed order in which the first few images are a fair sample of the classes."""
    listing = [(path, numbers[name]) for name in sorted(classes) for path in classes[name]]
    random.Random(0).shuffle(listing)
    return listing


def _read(listings: dict[str, Listing], label: str, size: int) -> dict[str, Examples]:
    paths = [path for listing in listings.values() for path, _ in listing]
    headers = {_header(path) for path in _progress(paths, f"Scanning {label}")}
    side = min(size, max(side for side, _ in headers))
    channels = max(channels for _, channels in headers)
    check_fits_in_memory(
        f"The {len(paths):,} images of {label} at {side} px",
        len(paths) * channels * side**2,
        "Choose a smaller --size, or fewer images.",
    )
    parts = {}
    for split, listing in listings.items():
        images = np.empty((len(listing), channels, side, side), np.uint8)
        for row, (path, _) in enumerate(_progress(listing, f"Reading {label}, {split}")):
            images[row] = _decode(path, side, channels)
        parts[split] = Examples(images, np.array([number for _, number in listing]))
    return parts


def _progress(items: list, description: str) -> tqdm:
    return tqdm(items, description, unit=" images", leave=False, delay=1, disable=None)


def _header(path: Path) -> tuple[int, int]:
    """An image's shorter side and its number of channels, without decoding it."""
    with _open(path) as image:
        if image.mode in ("I", "F"):
            raise UserError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8.")
        grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return min(image.size), 1 if grey else 3


def _decode(path: Path, side: int, channels: int) -> np.ndarray:
    """The upright image's central square, as uint8 CHW."""
    with _open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # `convert` would clip at 255, not scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (side, side))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error
