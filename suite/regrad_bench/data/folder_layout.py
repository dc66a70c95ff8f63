"""Which files of an image folder are in which split and class."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from regrad_bench.data.splits import SPLIT_OF_WORD
from regrad_bench.errors import UserError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = tuple(end for end, name in Image.registered_extensions().items() if name in FORMATS)
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".dcm")
JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
SPLIT_WORD = re.compile("|".join(sorted(SPLIT_OF_WORD, key=len, reverse=True)))

Classes = dict[str, list[str]]  # paths as text, which takes a fraction of a Path's memory
Skipped = dict[str, list[str]]  # paths by the reason why they are left out


@dataclass(frozen=True)
class Layout:
    splits: dict[str, Classes]
    skipped: Skipped  # only what looks like images that were meant to be read


def find_layout(folder: Path) -> Layout | None:
    """None if `folder` has no classes of images."""
    skipped: Skipped = defaultdict(list)
    folders = _split_folders(folder, skipped)
    splits = {split: _classes(path, skipped) for split, path in folders.items()}
    if not any(files for classes in splits.values() for files in classes.values()):
        return None
    _check_classes(folders, splits)
    return Layout(splits, skipped)


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in JUNK_FOLDERS]
    return sorted(shown, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible(folder) if entry.is_dir()]


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) and not entry.is_dir()


def _has_images(folder: Path) -> bool:
    with suppress(OSError):  # such as lost+found, which is no part of the set
        return any(_images_below(folder, defaultdict(list), []))
    return False


def _split_folders(folder: Path, skipped: Skipped) -> dict[str, Path]:
    subfolders = _subfolders(folder)
    splits = _named_as_splits(subfolders) or _named_alike(subfolders)
    if list(splits) == ["train"] and _is_a_class(splits["train"], subfolders):
        splits = {}
    if not splits:
        for path in subfolders:
            if (path / "train").is_dir() or (path / "training").is_dir():
                raise UserError(
                    f"{path} looks like a data set, not like a class. Pass that folder."
                )
        return {"train": folder}
    if "train" not in splits:
        raise UserError(f"{next(iter(splits.values()))} has no train folder beside it.")
    for path in subfolders:
        if path not in splits.values() and _has_images(path):
            skipped["beside the splits, and not named as one"].append(str(path))
    return {split: _unwrapped(path) for split, path in splits.items()}


def _is_a_class(train: Path, folders: list[Path]) -> bool:
    """As among bus, train and truck, but not beside test1."""
    others = [path.name.lower() for path in folders if path != train]
    return len(others) > 1 and not any(map(SPLIT_WORD.match, others)) and not _subfolders(train)


def _named_as_splits(folders: list[Path], before: str = "", after: str = "") -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for word, split in SPLIT_OF_WORD.items():
        for path in folders:
            if path.name.lower() == before + word + after:
                if split in splits:
                    raise UserError(
                        f"Both {splits[split]} and {path} look like the {split} set. Keep one."
                    )
                splits[split] = path
    return splits


def _named_alike(folders: list[Path]) -> dict[str, Path]:
    """Splits such as `training_set` and `test_set`: names that differ in the split's word alone."""
    for path in folders:
        name = path.name.lower()
        for word in SPLIT_WORD.finditer(name):
            splits = _named_as_splits(folders, name[: word.start()], name[word.end() :])
            if len(splits) > 1 and "train" in splits and _subfolders(splits["train"]):
                return splits
    return {}


def _unwrapped(split: Path) -> Path:
    """Unpacking train.zip often gives train/train/."""
    inner = split / split.name
    return inner if _subfolders(split) == [inner] and _subfolders(inner) else split


def _classes(folder: Path, skipped: Skipped) -> Classes:
    paths: dict[str, Path] = {}
    for entry in _visible(folder):
        if entry.is_dir():
            # macOS and Linux spell the same accented name with different code points.
            name = unicodedata.normalize("NFC", entry.name)
            if name in paths:
                skipped["a class's name in a second Unicode form"].append(str(paths[name]))
            paths[name] = Path(entry)
        elif _is_image(entry):
            skipped["in no class folder"].append(entry.path)
    return {name: _class_images(path, skipped) for name, path in paths.items()}


def _class_images(folder: Path, skipped: Skipped) -> list[str]:
    """Links to folders often lead to the same images again, so they count only on their own."""
    links: list[Path] = []
    if images := list(_images_below(folder, skipped, links)):
        skipped["a link to a folder, in a class with images of its own"] += map(str, links)
        return images
    seen = [folder.resolve()]
    for link in links:  # which grows as more are found
        target = link.resolve()
        if not any(target.is_relative_to(each) or each.is_relative_to(target) for each in seen):
            seen.append(target)
            images += _images_below(link, skipped, links)
        else:
            skipped["a link that overlaps a folder already read"].append(str(link))
    return images


def _images_below(folder: str | Path, skipped: Skipped, links: list[Path]) -> Iterator[str]:
    """Links to folders are not followed, but added to `links`."""
    for entry in _visible(folder):
        if _is_image(entry):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False):
            yield from _images_below(entry.path, skipped, links)
        elif entry.is_dir():
            links.append(Path(entry))
        elif entry.name.lower().endswith(UNREAD_SUFFIXES):
            skipped["in a format that is not read"].append(entry.path)


def _check_classes(folders: dict[str, Path], splits: dict[str, Classes]) -> None:
    train = splits["train"]
    if empty := [name for name, files in train.items() if not files]:
        path = folders["train"] / empty[0]
        raise UserError(f"The class folder {path} has no images ({', '.join(FORMATS)}).")
    if len(train) < 2:
        raise UserError(
            f"{folders['train']} needs a subfolder for each of at least two classes, "
            f"and has {', '.join(map(repr, train)) or 'none'}."
        )
    for split, classes in splits.items():
        present = [name for name, files in classes.items() if files]
        if not present:
            raise UserError(f"{folders[split]} has no class folders with images in them.")
        if extra := [name for name in present if name not in train]:
            raise UserError(
                f"{folders[split]} has classes that {folders['train']} lacks: "
                f"{', '.join(map(repr, extra))}."
            )
