"""A Pillow image of any mode and size, as a square of bytes."""

import numpy as np
from PIL import Image, ImageOps

SIZE_SAMPLE = 32  # images whose median size is a set's default size


def side_and_channels(image: Image.Image) -> tuple[int, int]:
    """An image's shorter side and its number of channels, without decoding it."""
    if image.mode in ("I", "F") and not _has_16_bits(image):
        raise ValueError("it has 32-bit pixels, whose range is unknown; give it 8 or 16")
    grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return min(image.size), 1 if grey else 3


def central_square(original: Image.Image, side: int, channels: int) -> np.ndarray:
    """The upright image's central square, as uint8 CHW."""
    image = ImageOps.exif_transpose(original)
    if _has_16_bits(original):  # `convert` would clip at 255, not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # alpha is dropped, which Pillow would warn of
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (side, side))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _has_16_bits(image: Image.Image) -> bool:
    # These two formats stop at 16 bits, but Pillow can open them as 32.
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
