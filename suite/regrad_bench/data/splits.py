"""What every data set becomes: three splits of bytes, served as normalised batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from regrad_bench.errors import UserError

MAX_BYTES = 8 * 2**30  # of decoded pixels; a set is held in memory
MAX_DEFAULT_SIZE = 224
HELD_OUT_SHARE = 0.1
MNIST_SIDE, PADDED_MNIST_SIDE = 28, 32  # five poolings need 32 px


class Examples(NamedTuple):
    """What a reader gives for one split: uint8 NCHW images and their class numbers."""

    images: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor  # uint8, NCHW, square, no larger than `size`
    labels: Tensor
    size: int
    mean: Tensor  # of the training images, per channel, on the scale 0 to 255
    std: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def batch(
        self, indices: Tensor | Sequence[int], normalise: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Float32 NCHW images at `size`, normalised or else from 0 to 1, and int64 labels."""
        rows = torch.as_tensor(indices, dtype=torch.int64)
        pixels = self.images[rows].float()
        images = (pixels - self.mean) / self.std if normalise else pixels / 255
        return transforms.resize(images, [self.size, self.size]).contiguous(), self.labels[rows]


@dataclass(frozen=True, eq=False)
class Data:
    train: Split
    validation: Split
    test: Split
    channels: int
    num_classes: int
    size: int


@dataclass(frozen=True)
class DataSource:
    """A data set that has been found but not yet read.

    `read(size)` gives the "train" split, and "validation" and "test" where the set has them.
    It may shrink its images to `size`, but need not.
    """

    label: str
    native_size: int
    read: Callable[[int], dict[str, Examples]]

    def load(self, size: int) -> Data:
        if size < 1:
            raise UserError(f"The image size must be at least 1 px, not {size}.")
        given = self.read(size)
        num_classes = int(given["train"].labels.max()) + 1
        parts = _three_splits(given, self.label)
        images = {name: _fit(torch.from_numpy(part.images), size) for name, part in parts.items()}
        mean, std = _statistics(images["train"])
        splits = {
            name: Split(images[name], torch.from_numpy(part.labels).long(), size, mean, std)
            for name, part in parts.items()
        }
        return Data(**splits, channels=len(mean), num_classes=num_classes, size=size)


def default_size(side: int) -> int:
    """The size to use for images whose shorter side is `side`, when the user names none."""
    return PADDED_MNIST_SIDE if side == MNIST_SIDE else min(side, MAX_DEFAULT_SIZE)


def check_fits_in_memory(what: str, num_bytes: int, advice: str) -> None:
    if num_bytes > MAX_BYTES:
        raise UserError(
            f"{what} would take {num_bytes / 2**30:,.1f} GiB of memory, "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB. {advice}"
        )


def _three_splits(given: dict[str, Examples], label: str) -> dict[str, Examples]:
    """Hold the missing splits out of train, the same examples on every run."""
    parts = dict(given)
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")  # as with ImageNet, whose `val` is what is reported
    missing = [name for name in ("validation", "test") if name not in parts]
    images, labels = parts["train"]
    if len(labels) <= len(missing):
        raise UserError(f"{label} has too few training images ({len(labels)}) to hold any out.")
    # In place, so that the splits are views. RandomState's stream is fixed across NumPy versions.
    for array in (images, labels):
        np.random.RandomState(0).shuffle(array)
    count = max(1, round(HELD_OUT_SHARE * len(labels)))
    for name in missing:
        parts[name] = Examples(images[:count], labels[:count])
        images, labels = images[count:], labels[count:]
    return parts | {"train": Examples(images, labels)}


def _fit(images: Tensor, size: int) -> Tensor:
    """Square images of at most `size`. Enlarging is left to each batch."""
    side = min(images.shape[-2:])
    images = transforms.center_crop(images, [side, side])
    if side > size:
        return torch.cat([transforms.resize(part, [size, size]) for part in images.split(256)])
    if side == MNIST_SIDE and size >= PADDED_MNIST_SIDE:
        return transforms.pad(images, [(PADDED_MNIST_SIDE - MNIST_SIDE) // 2])
    return images


def _statistics(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation, from histograms: no float copy of the set is made."""
    counts = torch.stack([plane.flatten().bincount(minlength=256) for plane in images.unbind(1)])
    shares = counts.double() / counts.sum(1, keepdim=True)
    levels = torch.arange(256, dtype=torch.float64)
    mean = shares @ levels
    variance = (shares * (levels - mean[:, None]) ** 2).sum(1)
    std = variance.sqrt().clamp(min=1)  # a constant channel stays finite
    return mean.float().view(-1, 1, 1), std.float().view(-1, 1, 1)
