"""Images of more than 8 bits, as bytes. One scale serves a whole set, so its images compare."""

import re
import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

LOWEST = -(2**15)  # of signed pixels, as CT has them
LEVELS = 2**16 - LOWEST
DEPTHS = (8, 10, 12, 14, 16)
STRAY_FRACTION = 1e-4  # of the pixels at each end, such as a sensor's dead and hot ones
LEAST_FRACTION_OF_DEPTH = 1 / 4

_TWO_BYTES = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's raw modes


class Window(NamedTuple):
    """The values from `low` up to, but without, `high` are spread over a byte."""

    low: int = 0
    high: int = 2**16


def is_deep(image: Image.Image) -> bool:
    """Without decoding it."""
    if image.mode == "I":  # Pillow can open 16 bits as 32
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)
        return image.format in ("PNG", "PPM") or bits == (16,)
    return image.mode.startswith("I;16") or _has_16_bit_colour(image)


def count_levels(image: Image.Image) -> np.ndarray:
    """How many samples have each value, from `LOWEST`."""
    colours = _samples(image)[..., :3]
    return np.bincount(colours.ravel() - LOWEST, minlength=LEVELS)


def window_of(levels: np.ndarray) -> Window:
    """The range of the camera's depth or, if the set uses little of that, the set's own range."""
    fractions = levels.cumsum() / levels.sum()
    low, high = (
        int(at) + LOWEST for at in fractions.searchsorted([STRAY_FRACTION, 1 - STRAY_FRACTION])
    )
    if low == high:  # a few spots on an even ground are the picture
        low, high = (int(at) + LOWEST for at in levels.nonzero()[0][[0, -1]])
    top = next(2**bits for bits in DEPTHS if high < 2**bits)
    fills_depth = low >= 0 and (low == high or high - low >= LEAST_FRACTION_OF_DEPTH * top)
    return Window(0, top) if fills_depth else Window(low, high + 1)


def in_8_bits(image: Image.Image, window: Window) -> Image.Image:
    """Upright."""
    samples, (low, high) = _samples(image), window
    colours = (samples[..., :3] - low) * 256 // (high - low)
    bands = np.dstack([colours.clip(0, 255), samples[..., 3:] >> 8]).astype(np.uint8)
    return Image.fromarray(bands[..., 0] if bands.shape[-1] == 1 else bands)


def _samples(image: Image.Image) -> np.ndarray:
    """Upright, as int32 HWC."""
    if not _has_16_bit_colour(image):
        return np.asarray(ImageOps.exif_transpose(image), np.int32)[..., None]
    return _one_byte(image, low=False) << 8 | _one_byte(image, low=True)


def _has_16_bit_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    return bool(tiles and _TWO_BYTES.fullmatch(_raw_mode(tiles[0])))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _one_byte(original: Any, low: bool) -> np.ndarray:
    """Pillow keeps only the high byte of a colour. Told the other byte order, it keeps the low."""
    image = Image.open(original.fp, formats=[original.format])
    bands, order = _raw_mode(image.tile[0]).split(";16")
    if low:
        big = order == "B" or (order == "N" and sys.byteorder == "big")
        # Grey with alpha has no other order, but its four bytes read as the four bands.
        mode = "RGBA" if bands == "LA" else f"{bands};16{'L' if big else 'B'}"
        image.tile = [_with_raw_mode(tile, mode) for tile in image.tile]
    pixels = np.asarray(ImageOps.exif_transpose(image), np.int32)
    return pixels[..., [1, 1, 1, 3]] if low and bands == "LA" else pixels


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
