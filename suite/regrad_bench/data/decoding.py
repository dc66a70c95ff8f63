"""The one pass over a data set: each image is brought to size and stored, and the set summed up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from regrad_bench.data.progress import image_bar
from regrad_bench.data.splits import MNIST_SIDE, PADDED_MNIST_SIDE, given_rows
from regrad_bench.data.streams import Stream
from regrad_bench.errors import UserError

Store = Callable[[slice, Tensor], object]
"""Takes the images of these rows. The rows come in order."""


@dataclass(frozen=True)
class Summary:
    """All there is to a decoded set but its pixels."""

    counts: dict[str, int]  # of the set's own splits, in the order of their rows
    shape: tuple[int, ...]  # of a stored image
    labels: list[int]  # by row
    mean: list[float]  # of the training images, per channel
    std: list[float]
    digest: str  # of the pixels, the labels and the splits


def stored_shape(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Square and at most `size`. Enlarging is left to each batch."""
    channels, side = shape[0], min(*shape[1:], size)
    if side == MNIST_SIDE and size >= PADDED_MNIST_SIDE:
        side = PADDED_MNIST_SIDE
    return channels, side, side


def decode(
    label: str, streams: Mapping[str, Stream], size: int, train_rows: Tensor, store: Store
) -> Summary:
    counts = {name: stream.count for name, stream in streams.items()}
    total, shape = sum(counts.values()), stored_shape(streams["train"].shape, size)
    labels = torch.empty(total, dtype=torch.int64)
    in_train = torch.zeros(total, dtype=torch.bool).index_fill_(0, train_rows, True)
    histograms = torch.zeros(shape[0], 256, dtype=torch.int64)
    rows, digest = slice(0, 0), sha256(repr((counts, shape)).encode())
    with image_bar(f"Reading {label}", total) as bar:
        for stream in streams.values():
            for chunk in stream.chunks:
                rows = slice(rows.stop, rows.stop + len(chunk.labels))
                images = _fit(torch.from_numpy(chunk.images), shape[-1])
                store(rows, images)
                digest.update(images.contiguous().numpy().data)
                labels[rows] = torch.from_numpy(chunk.labels)
                for channel, plane in enumerate(images[in_train[rows]].unbind(1)):
                    histograms[channel] += plane.flatten().bincount(minlength=256)
                bar.update(len(images))
    _check_labels(streams, {name: labels[rows] for name, rows in given_rows(counts).items()})
    digest.update(labels.numpy().data)
    return Summary(
        counts, shape, labels.tolist(), *_statistics(histograms), digest.hexdigest()[:16]
    )


def _fit(images: Tensor, stored_side: int) -> Tensor:
    side = min(images.shape[-2:])
    images = transforms.center_crop(images, [side, side])
    if side > stored_side:
        return transforms.resize(images, [stored_side, stored_side])
    return transforms.pad(images, [(stored_side - side) // 2])


def _check_labels(streams: Mapping[str, Stream], labels: Mapping[str, Tensor]) -> None:
    classes = labels["train"].unique()
    for name, stream in streams.items():
        if len(strangers := torch.isin(labels[name], classes, invert=True).nonzero()):
            index = int(strangers[0])
            raise UserError(
                f"{stream.name} has the label {int(labels[name][index])} at index {index}, "
                "but no training image does."
            )


def _statistics(histograms: Tensor) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation. Whole counts make them independent of the chunks."""
    fractions = histograms.double() / histograms.sum(1, keepdim=True)
    levels = torch.arange(256, dtype=torch.float64)
    mean = fractions @ levels
    variance = (fractions * (levels - mean[:, None]) ** 2).sum(1)
    std = variance.sqrt().clamp(min=1)  # a constant channel stays finite
    return mean.tolist(), std.tolist()
