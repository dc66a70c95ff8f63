"""One item of a user's Dataset, as a Pillow image and a class number."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
from PIL import Image
from torch import Tensor

from regrad_bench.data.pictures import side_and_channels
from regrad_bench.errors import UserError

CHANNELS = (1, 3)
MAX_CLASSES = 1_000_000
PAIR_ADVICE = "For arrays of images and labels, return TensorDataset(images, labels)."


def picture_and_label(item: object) -> tuple[Image.Image, int]:
    """A UserError's message goes on from the item's name."""
    if isinstance(item, Mapping):
        if "image" not in item or "label" not in item:
            raise UserError(f"has the keys {list(item)}, and needs 'image' and 'label'.")
        item = item["image"], item["label"]
    if not isinstance(item, tuple | list):
        raise UserError(f"is {_described(item)}, not a pair (image, label). {PAIR_ADVICE}")
    if len(item) != 2:
        raise UserError(f"has {len(item)} parts, and must be a pair (image, label).")
    return _picture(item[0]), _label(item[1])


def _picture(image: object) -> Image.Image:
    if isinstance(image, Image.Image):
        side_and_channels(image)  # which refuses pixels of unknown range
        return image
    if isinstance(image, Tensor):
        tensor = image.detach().cpu()
        array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    elif isinstance(image, np.ndarray):
        array = image
    else:
        raise UserError(f"has {_described(image)} as its image, not a PIL image, array or tensor.")
    return Image.fromarray(_as_bytes(_channels_last(array, isinstance(image, Tensor))))


def _channels_last(array: np.ndarray, was_tensor: bool) -> np.ndarray:
    """HW or HWC. Where the shape allows both, a tensor is CHW and an array is HWC."""
    if array.ndim == 2 and array.size:
        return array
    if array.ndim == 3 and array.size:
        first, last = array.shape[0] in CHANNELS, array.shape[2] in CHANNELS
        if first or last:
            array = array.transpose(1, 2, 0) if first and (was_tensor or not last) else array
            return array[..., 0] if array.shape[2] == 1 else array
    raise UserError(
        f"has an image of shape {array.shape}. It must be H×W, C×H×W or H×W×C, "
        "with 1 or 3 channels."
    )


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f":
        raise UserError(
            f"has an image of {array.dtype}, whose range is unknown. "
            "Give uint8 from 0 to 255, or floats from 0 to 1."
        )
    if not np.isfinite(array).all():
        raise UserError("has an image with NaN or infinite values.")
    levels = np.rint(array.astype(np.float64) * 255)
    if levels.min() < 0 or levels.max() > 255:
        raise UserError(
            f"has a float image with values from {array.min():.3g} to {array.max():.3g}, outside "
            "0 to 1. Leave Normalize out, since regrad normalises, and give 0 to 255 as uint8."
        )
    return levels.astype(np.uint8)


def _label(label: object) -> int:
    if isinstance(label, Tensor | np.ndarray | np.generic):
        if label.reshape(-1).shape != (1,):
            raise UserError(f"has {_described(label)} as its label, not one class number.")
        label = label.item()
    if not isinstance(label, Real) or not 0 <= float(label) < MAX_CLASSES or float(label) % 1:
        raise UserError(
            f"has the label {label!r:.60}, not a class number from 0 to {MAX_CLASSES - 1:,}."
        )
    return int(float(label))


def _described(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
