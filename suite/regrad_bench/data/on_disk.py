"""Decoded images in a file, read a batch at a time."""

import math
import os
import weakref

import torch
from torch import Tensor

from regrad_bench.errors import UserError


class ImagesOnDisk:
    """Stands in for a uint8 NCHW tensor: the given rows of a file of equally large images.

    It reads rather than maps the file, since mapped pages count as the process's memory.
    """

    def __init__(self, descriptor: int, image_shape: tuple[int, ...], rows: Tensor) -> None:
        self.shape = (len(rows), *image_shape)
        self._rows = rows
        self._descriptor = os.dup(descriptor)  # the file lives as long as this does, named or not
        weakref.finalize(self, os.close, self._descriptor)

    def subset(self, indices: Tensor) -> "ImagesOnDisk":
        return ImagesOnDisk(self._descriptor, self.shape[1:], self._rows[indices])

    def __getitem__(self, indices: Tensor) -> Tensor:
        rows, image_bytes = self._rows[indices].tolist(), math.prod(self.shape[1:])
        images = torch.empty((len(rows), *self.shape[1:]), dtype=torch.uint8)
        for image, row in zip(images.numpy(), rows, strict=True):
            if os.preadv(self._descriptor, [image.data], row * image_bytes) != image_bytes:
                raise UserError("The file of decoded images was cut short while in use.")
        return images
