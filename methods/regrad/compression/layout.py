"""A tensor's values in the order in which they lie in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from math import prod

import torch
from torch import Tensor


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions, from the outermost to the innermost.

    One of size 1 could stand anywhere. It goes where torch's own layouts have it, since ops tell
    the layout by all strides, and batch norm misreads a tensor that is nearly channels-last.
    """
    return _order(tensor.shape, tensor.stride())


@lru_cache(4096)
def _order(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    dims = range(len(shape))
    order = sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1))
    real = [dim for dim in order if shape[dim] != 1]
    if len(dims) in (4, 5) and real != sorted(real):
        channels_last = (0, *dims[2:], 1)
        if real == [dim for dim in channels_last if shape[dim] != 1]:
            return channels_last
    return tuple(order)


def has_no_gaps(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


@lru_cache(4096)
def run_length(small: torch.Size, shape: torch.Size, order: tuple[int, ...]) -> int:
    """How many values in a row take each entry of a contiguous tensor that is broadcast to them.

    0 unless they take the entries in turn.
    """
    varying = [dim for dim, size in enumerate(small) if size != 1]
    real = [dim for dim in order if shape[dim] != 1]
    first = real.index(varying[0]) if varying else 0
    end = first + len(varying)
    return prod(shape[dim] for dim in real[end:]) if real[first:end] == varying else 0


def is_on_host(tensor: Tensor) -> bool:
    """Whether Python can read its values without waiting for a device."""
    return tensor.is_cpu


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the kernels compute in: float32 holds every smaller float exactly."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def slice_of(tensor: Tensor, dim: int, start: int, rows: int) -> Tensor:
    """Of a tensor that may be broadcast along the dimension."""
    size = tensor.shape[dim]
    return tensor if size == 1 else tensor.narrow(dim, start, min(rows, size - start))


def flat(tensor: Tensor) -> Tensor:
    """The values in memory order and in the working dtype: a view, where that is possible."""
    return _ordered(tensor).to(working_dtype(tensor.dtype)).contiguous().view(-1)


def _ordered(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.permute(memory_order(tensor))


@contextmanager
def filling(out: Tensor) -> Iterator[Tensor]:
    """A flat tensor of the working dtype, whose values end up in `out`, which has no gaps."""
    values = _ordered(out).view(-1)
    if out.dtype == working_dtype(out.dtype):
        yield values
    else:
        yield (wide := torch.empty_like(values, dtype=working_dtype(out.dtype)))
        values.copy_(wide)


@contextmanager
def widened(out: Tensor) -> Iterator[Tensor]:
    """As `filling`, in the shape of `out`."""
    if out.dtype == working_dtype(out.dtype):
        yield out
    else:
        yield (wide := torch.empty_like(out, dtype=working_dtype(out.dtype)))
        out.copy_(wide)
