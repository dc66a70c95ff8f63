"""A tensor that is stored in slices, so that no step needs a second copy of all of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from random import Random

import torch
from torch import Tensor

from regrad.compression.codecs import Codec, Parts
from regrad.compression.layout import memory_order
from regrad.kernels.packing import Kernels

# On a CPU a slice stays in the cache between two ops. Elsewhere it must outweigh their launches.
CPU_SLICE, DEVICE_SLICE = 2**20, 2**23


@dataclass(frozen=True, eq=False)
class Packed:
    """The slices are along the dimension that is outermost in memory, usually the examples."""

    codec: Codec
    kernels: Kernels
    shape: torch.Size
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    rows: int  # of a slice
    parts: list[Parts]

    @staticmethod
    def of(tensor: Tensor, codec: Codec, kernels: Kernels, seeds: Random) -> "Packed":
        order = memory_order(tensor)
        rows = slice_rows(tensor, order[0])
        slices = zip(tensor.split(rows, order[0]), _by_slice(codec, order[0], rows), strict=False)
        parts = [each.encode(values, kernels, seeds.getrandbits(31)) for values, each in slices]
        return Packed(codec, kernels, tensor.shape, order, tensor.dtype, tensor.device, rows, parts)

    @property
    def strides(self) -> tuple[int, ...]:
        return torch.empty_permuted(self.shape, self.order, device="meta").stride()

    def empty(self, rows: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor in this one's memory order: whole, or of at most so many rows."""
        shape = list(self.shape)
        shape[self.order[0]] = min(shape[self.order[0]], rows or shape[self.order[0]])
        fresh = torch.empty_permuted(
            shape, self.order, dtype=dtype or self.dtype, device=self.device
        )
        self.kernels.prepare(fresh)
        return fresh

    def slices(self, *tensors: Tensor) -> Iterator[tuple[Codec, Parts, tuple[Tensor, ...]]]:
        """Each slice's codec and parts, with the same slice of other tensors."""
        dim = self.order[0]
        pieces = zip(*(tensor.split(self.rows, dim) for tensor in tensors), strict=True)
        codecs = _by_slice(self.codec, dim, self.rows)
        for parts, piece in zip(self.parts, pieces, strict=True):
            yield next(codecs), parts, piece

    def decode(self) -> Tensor:
        self.decode_into(whole := self.empty())
        return whole

    def decode_into(self, out: Tensor, first: int = 0) -> None:
        """As many slices as it holds, from this one on."""
        dim = self.order[0]
        codecs = _by_slice(self.codec, dim, self.rows, first)
        for i, piece in enumerate(out.split(self.rows, dim), first):
            next(codecs).decode(self.parts[i], self.kernels, piece)


def slice_rows(tensor: Tensor, dim: int = 0) -> int:
    size = CPU_SLICE if tensor.is_cpu else DEVICE_SLICE
    return max(1, size * tensor.shape[dim] // tensor.numel())


def _by_slice(codec: Codec, dim: int, rows: int, first: int = 0) -> Iterator[Codec]:
    """Without end."""
    for number in count(first):
        if (sliced := codec.of_slice(dim, number * rows, rows)) is codec:
            yield from repeat(codec)
        yield sliced
