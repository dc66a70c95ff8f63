"""What every data set becomes: three splits of bytes, served as normalised batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from regrad_bench.data.on_disk import ImagesOnDisk
from regrad_bench.errors import UserError

MAX_DEFAULT_SIZE = 224
HELD_OUT_FRACTION = 0.1
MNIST_SIDE, PADDED_MNIST_SIDE = 28, 32  # five poolings need 32 px
SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}


class Examples(NamedTuple):
    """Images as uint8 NCHW, and their class numbers."""

    images: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor | ImagesOnDisk  # uint8, NCHW, square, no larger than `size`
    labels: Tensor
    size: int
    mean: Tensor  # of the training images, per channel, on the scale 0 to 255
    std: Tensor
    rows: Tensor  # each image's place in the set's order, which the training split does not follow

    def __len__(self) -> int:
        return len(self.labels)

    def first_of_each_class(self, count: int | None) -> "Split":
        """A smaller class stays whole. None keeps all."""
        if count is None:
            return self
        in_order = self.rows.argsort()
        by_class = in_order[self.labels[in_order].argsort(stable=True)]
        parts = by_class.split(self.labels.bincount().tolist())
        kept = torch.cat([part[:count] for part in parts]).sort().values
        images = self.images
        subset = images[kept] if isinstance(images, Tensor) else images.subset(kept)
        return replace(self, images=subset, labels=self.labels[kept], rows=self.rows[kept])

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
    digest: str


def default_size(side: int) -> int:
    """The size to use for images whose shorter side is `side`, when the user names none."""
    return PADDED_MNIST_SIDE if side == MNIST_SIDE else min(side, MAX_DEFAULT_SIZE)


def given_rows(counts: Mapping[str, int]) -> dict[str, Tensor]:
    """Number the images of a set's own splits, one split after another."""
    rows = torch.arange(sum(counts.values())).split(list(counts.values()))
    return dict(zip(counts, rows, strict=True))


def three_splits(counts: Mapping[str, int], label: str) -> dict[str, Tensor]:
    """Each split's rows. Missing splits are held out of train, the same ones on every run."""
    rows = given_rows(counts)
    if "test" not in rows and "validation" in rows:
        rows["test"] = rows.pop("validation")  # as with ImageNet, whose `val` is what is reported
    missing = [name for name in ("validation", "test") if name not in rows]
    train = rows["train"]
    if len(train) <= len(missing):
        raise UserError(f"{label} has too few training images ({len(train)}) to hold any out.")
    np.random.RandomState(0).shuffle(train.numpy())  # its stream is fixed across NumPy versions
    count = max(1, round(HELD_OUT_FRACTION * len(train)))
    for name in missing:
        rows[name], train = train[:count], train[count:]
    return rows | {"train": train}
