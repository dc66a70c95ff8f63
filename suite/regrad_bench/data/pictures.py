"""A Pillow image of any mode and size, as a square of bytes."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from regrad_bench.data.bit_depth import Window, count_levels, in_8_bits, is_deep, window_of

SIZE_SAMPLE = 32  # images whose median size is a set's default size
GROUNDS = (255, 0, 128)  # the greys that may lie behind a transparent image, best first
LEAST_CONTRAST = 32  # to the ground, for a pixel to show
MAY_VANISH = 0.1  # of a drawing, such as its highlights


@dataclass
class Survey:
    """What must be known of all of a set's images before any is brought to size."""

    side: int = 1  # the largest shorter side
    channels: int = 1
    levels: np.ndarray | None = None  # of the images of more than 8 bits, which alone are decoded

    def add(self, image: Image.Image) -> None:
        side, channels = side_and_channels(image)
        self.side, self.channels = max(self.side, side), max(self.channels, channels)
        if is_deep(image):
            self.levels = count_levels(image) + (0 if self.levels is None else self.levels)

    @property
    def window(self) -> Window:
        return Window() if self.levels is None else window_of(self.levels)


def side_and_channels(image: Image.Image) -> tuple[int, int]:
    """An image's shorter side and its number of channels, without decoding it."""
    if image.mode in ("I", "F") and not is_deep(image):
        raise ValueError("it has 32-bit pixels, whose range is unknown; give it 8 or 16")
    grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return min(image.size), 1 if grey else 3


def central_square(original: Image.Image, side: int, channels: int, window: Window) -> np.ndarray:
    """The upright image's central square, as uint8 CHW."""
    image = in_8_bits(original, window) if is_deep(original) else ImageOps.exif_transpose(original)
    if image.has_transparency_data:
        image = _on_a_ground(image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (side, side))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _on_a_ground(image: Image.Image) -> Image.Image:
    """On white, unless too much of the drawing would vanish there."""
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == alpha.max():  # it draws no shape
        return image
    fractions = (
        np.bincount(np.asarray(image.convert("L")).ravel(), alpha.ravel(), 256) / alpha.sum()
    )

    def lost(ground: int) -> float:
        return max(MAY_VANISH, fractions[abs(np.arange(256) - ground) < LEAST_CONTRAST].sum())

    ground = min(GROUNDS, key=lost)
    return Image.alpha_composite(Image.new("RGBA", image.size, (ground,) * 3), image)
