"""The forms in which one slice of a saved tensor is stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from regrad.compression.layout import (
    filling,
    flat,
    memory_order,
    run_length,
    slice_of,
    widened,
    working_dtype,
)
from regrad.errors import Unsupported
from regrad.kernels.packing import PLAIN, SHORTEST_RUN, Affine, Finish, Kernels

Parts = tuple[Tensor, ...]


class Codec(ABC):
    def precision(self) -> int:
        """The bits of its coarsest rounding."""
        return 32

    @abstractmethod
    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts: ...

    @abstractmethod
    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        """Fill `out`, which has the shape and memory order of the values, and no gaps."""

    def encode_affine(self, values: Tensor, kernels: Kernels, seed: int, by: Affine) -> Parts:
        """Of (values - shift) * scale. Both are of the working dtype, and broadcast."""
        return self.encode((values - by.shift).mul_(by.scale), kernels, seed)

    def decode_with(self, parts: Parts, kernels: Kernels, out: Tensor, finish: Finish) -> None:
        """`out` is of the working dtype, and the addend is like it. The factors broadcast."""
        by, addend, gain, bitmap = finish
        self.decode(parts, kernels, values := torch.empty_like(out) if addend is out else out)
        if by:
            values.mul_(by.scale).add_(by.shift)  # addcmul is slow if two operands broadcast
        if addend is not None and gain is not None:
            torch.addcmul(values, addend, gain, out=out)
        elif addend is not None:
            torch.add(values, addend, out=out)
        if bitmap is not None:
            kernels.select(bitmap, values := flat(out), values)

    def of_slice(self, dim: int, start: int, rows: int) -> "Codec":
        """Itself, if it is the same for every slice."""
        return self


@dataclass(frozen=True)
class Quantized(Codec):
    bits: int
    width: int = 0  # of a row, whose columns are grouped one by one. With 0, groups are runs

    def precision(self) -> int:
        return self.bits

    def encode(
        self, values: Tensor, kernels: Kernels, seed: int, by: Affine | None = None
    ) -> Parts:
        if self.width:
            return kernels.quantize_columns(flat(values), self.width, self.bits, seed, by)
        return kernels.quantize(flat(values), self.bits, seed, by)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor, finish: Finish = PLAIN) -> None:
        with filling(out) as values:
            if self.width:
                kernels.dequantize_columns(
                    parts[0], parts[1], self.width, self.bits, values, finish
                )
            else:
                kernels.dequantize(parts[0], parts[1], self.bits, values, finish)

    def encode_affine(self, values: Tensor, kernels: Kernels, seed: int, by: Affine) -> Parts:
        if fused := self._for_kernel(by, values):
            return self.encode(values, kernels, seed, fused)
        return super().encode_affine(values, kernels, seed, by)

    def decode_with(self, parts: Parts, kernels: Kernels, out: Tensor, finish: Finish) -> None:
        by, addend, gain, bitmap = finish
        if by and not (by := self._for_kernel(by, out)):
            super().decode_with(parts, kernels, out, finish)
            return
        addend = None if addend is None else flat(addend)
        self.decode(parts, kernels, out, Finish(by, addend, gain, bitmap))

    def _for_kernel(self, by: Affine, like: Tensor) -> Affine | None:
        """If it goes by column, or by long runs, the kernel applies it in the same pass."""
        if by.scale.shape != by.shift.shape or by.scale.dim() != like.dim():
            return None
        run, dtype = (
            run_length(by.scale.shape, like.shape, memory_order(like)),
            working_dtype(like.dtype),
        )
        if (run, by.scale.numel()) == (1, self.width) if self.width else run >= SHORTEST_RUN:
            return Affine(by.scale.to(dtype).contiguous(), by.shift.to(dtype).contiguous(), run)
        return None


@dataclass(frozen=True)
class Pruned(Codec):
    keep: float

    def count(self, values: Tensor) -> int:
        return max(1, round(self.keep * values.numel()))

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        return kernels.prune(flat(values), self.count(values))

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with filling(out) as values:
            kernels.restore(parts[0], parts[1], values)


@dataclass(frozen=True, eq=False)
class Standardized(Codec):
    """A norm's input, stored as (x - mean) * invstd.

    A group spans channels or rows, and backward multiplies the error of each by its invstd. Stored
    as it is, a nearly constant one would take on its neighbours' error a hundred times over.
    """

    inner: Codec
    mean: Tensor  # both in the working dtype, with as many dimensions as x
    invstd: Tensor

    def precision(self) -> int:
        return self.inner.precision()

    def of_slice(self, dim: int, start: int, rows: int) -> Codec:
        mean, invstd = (slice_of(each, dim, start, rows) for each in (self.mean, self.invstd))
        inner = self.inner.of_slice(dim, start, rows)
        is_same = inner is self.inner and mean is self.mean and invstd is self.invstd
        return self if is_same else Standardized(inner, mean, invstd)

    def standardize(self, values: Tensor) -> Tensor:
        return (values - self.mean).mul_(self.invstd)

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        return self.inner.encode_affine(values, kernels, seed, Affine(self.invstd, self.mean))

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with widened(out) as z:
            self.inner.decode_with(parts, kernels, z, Finish(Affine(1 / self.invstd, self.mean)))


@dataclass(frozen=True)
class Derivative(Codec):
    """An activation function's slope at each input, which is all that its backward pass reads.

    Its range is about 1 whatever the input's is, and backward is linear in it, so has no bias.
    """

    inner: Codec
    backward: Callable[[Tensor, Tensor], Tensor]  # of dL/dy and the input

    def precision(self) -> int:
        return self.inner.precision()

    def slopes(self, values: Tensor) -> Tensor:
        return self.backward(torch.ones_like(values := flat(values)), values)

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        return self.inner.encode(self.slopes(values), kernels, seed)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        raise Unsupported(
            "below 8 bits, CompressSaved stores the slope of GELU, SiLU, Mish and hardswish in "
            "place of their input, so it has no second derivative and no batched gradient there. "
            "Use bits=8"
        )


@dataclass(frozen=True)
class Logits(Codec):
    """A probability as its logit in 8 bits, and one bit for whether it is exactly 0 or 1.

    A loss divides by the exact p or 1 - p, and backward multiplies by the stored one. On this scale
    both keep a small relative error, where even levels would turn a p of 1e-9 into a whole step.
    """

    signed: bool  # between -1 and 1, as from tanh
    inner: ClassVar[Quantized] = Quantized(8)

    def logits(self, values: Tensor) -> Tensor:
        return values.atanh() if self.signed else values.logit()

    def values(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.tanh_() if self.signed else logits.sigmoid_()

    @staticmethod
    def finite(logits: Tensor) -> Tensor:
        """Of an infinite one only the sign is stored, which a step, always below 1, cannot flip."""
        return logits.nan_to_num(math.nan, 1.0, -1.0)

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        logits = self.logits(flat(values))
        is_finite = kernels.mark(logits, -math.inf, math.inf)
        return *self.inner.encode(self.finite(logits), kernels, seed), is_finite

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with filling(out) as logits:
            self.inner.decode(parts, kernels, logits)
            kernels.select(parts[2], is_finite := torch.ones_like(logits), is_finite)
            self.values(logits.div_(is_finite))


@dataclass(frozen=True)
class Bitmap(Codec):
    """One bit for whether a value lies between the bounds. It decodes to `inside` or `outside`."""

    low: float = 0.0
    high: float = math.nan  # no bound, not even for inf
    inside: float = 1.0
    outside: float = 0.0
    nan_inside: bool = True

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        values = flat(values)
        if not self.nan_inside:
            values = values.nan_to_num(-math.inf, math.inf, -math.inf)
        return (kernels.mark(values, self.low, self.high),)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with filling(out) as values:
            kernels.select(parts[0], values.fill_(self.inside), values)
            if self.outside:
                values.masked_fill_(values == 0, self.outside)


@dataclass(frozen=True, eq=False)
class Offsets(Codec):
    """Pooling indices, each as its distance from the index at which its window starts."""

    starts: Tensor  # for each position of the output
    reach: int  # the longest distance

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        dtype = next(each for each in _INTEGERS if self.reach <= torch.iinfo(each).max)
        # Narrowing and subtracting both wrap around, so the cheaper order is as good.
        return (values.to(dtype, copy=True).sub_(self.starts.to(dtype)),)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        out.copy_(parts[0]).add_(self.starts)


@dataclass(frozen=True)
class Blank(Codec):
    """For a tensor of which backward reads only the shape."""

    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        return ()

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        out.zero_()


_INTEGERS = (torch.uint8, torch.int16, torch.int32, torch.int64)
