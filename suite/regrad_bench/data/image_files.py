"""Which files are images, and how one is opened. Pillow decides, by a file's content."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from regrad_bench.errors import MAX_LISTED, UserError

# Pillow knows these, but cannot decode them itself. For EPS it would start Ghostscript.
NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_FORMAT_OF_SUFFIX = Image.registered_extensions()  # which loads all of Pillow's formats
FORMATS = tuple(name for name in Image.ID if name not in NOT_DECODED)
# Those with a signature: the others would take a file of any kind for one of theirs.
SIGNED_FORMATS = tuple(name for name in FORMATS if Image.OPEN[name][1])
SUFFIXES = {end for end, name in _FORMAT_OF_SUFFIX.items() if name in FORMATS}
# Pictures all the same, so a class must not go on without them.
UNREAD_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".svg", ".exr", ".dcm", ".dng", ".cr2"}
UNREAD_SUFFIXES |= {".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
UNREAD_SUFFIXES -= SUFFIXES


class BrokenImage(UserError):
    def __init__(self, faults: list[str]) -> None:
        self.faults = faults
        count, more = len(faults), len(faults) - MAX_LISTED
        what, them = ("the image", "it") if count == 1 else (f"{count:,} images:", "them")
        listed = ", ".join(faults[:MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")
        super().__init__(f"Cannot read {what} {listed}. Replace or remove {them}.")


def images_among(paths: list[str]) -> list[str]:
    """Of one folder's files. One that is named as an image counts, so that its damage is told of.

    A camera's own format beside a readable image of the same name is a second copy.
    """
    unread = {path for path in paths if _stem_and_suffix(path)[1] in UNREAD_SUFFIXES}
    images = [path for path in paths if path not in unread and _is_image(path)]
    stems = {_stem_and_suffix(path)[0] for path in images} if unread else set()
    return sorted([*images, *(path for path in unread if _stem_and_suffix(path)[0] not in stems)])


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise BrokenImage([f"{path} (empty, damaged or in a format that Pillow lacks)"]) from error
    except Exception as error:  # damage can make a decoder or the EXIF parser raise anything
        raise BrokenImage([f"{path} ({error})"]) from error


def _stem_and_suffix(path: str) -> tuple[str, str]:
    name = path.rpartition(os.sep)[2].partition("?")[0]  # wget keeps the query of a.jpg?w=640
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    return stem, suffix.lower()


def _is_image(path: str) -> bool:
    if _stem_and_suffix(path)[1] in SUFFIXES:
        return True
    try:
        Image.open(path, formats=SIGNED_FORMATS).close()
    except (Image.UnidentifiedImageError, ValueError):  # the latter: text that starts as a PPM does
        return False
    except Exception:  # damaged or unreadable, which opening it again will say
        return True
    return True
