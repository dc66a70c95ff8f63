"""Codecs that store nothing of their own, and decode by an op on the parts of other tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from regrad.compression.codecs import Codec, Parts
from regrad.compression.layout import slice_of, widened
from regrad.kernels.packing import PLAIN, Affine, Finish, Kernels


class Stored(NamedTuple):
    codec: Codec
    parts: int  # how many of a slice's parts are its


class Derived(Codec):
    def encode(self, values: Tensor, kernels: Kernels, seed: int) -> Parts:
        raise TypeError("a formula takes the parts of its operands")


def affine(z: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return z.mul_(weight).add_(bias)


@dataclass(frozen=True, eq=False)
class Rebuilt(Derived):
    op: Callable[..., Tensor]  # in place on the first operand, which is a stored one
    operands: tuple[Stored | Tensor | float, ...]

    def precision(self) -> int:
        return min(each.codec.precision() for each in self.operands if isinstance(each, Stored))

    def of_slice(self, dim: int, start: int, rows: int) -> Codec:
        def sliced(operand: Stored | Tensor | float) -> Stored | Tensor | float:
            if isinstance(operand, Stored):
                codec = operand.codec.of_slice(dim, start, rows)
                return operand if codec is operand.codec else Stored(codec, operand.parts)
            return slice_of(operand, dim, start, rows) if isinstance(operand, Tensor) else operand

        operands = tuple(map(sliced, self.operands))
        return self if all(map(is_, operands, self.operands)) else Rebuilt(self.op, operands)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with widened(out) as wide:
            if not self._fuse(parts, kernels, wide, PLAIN):
                self.op(*self._decode_operands(parts, kernels, wide))

    def decode_with(self, parts: Parts, kernels: Kernels, out: Tensor, finish: Finish) -> None:
        if finish.affine or not self._fuse(parts, kernels, out, finish):
            super().decode_with(parts, kernels, out, finish)

    def _fuse(self, parts: Parts, kernels: Kernels, out: Tensor, finish: Finish) -> bool:
        """Decode, if the op can be one more step in the last operand's pass."""
        match self.operands:
            case Stored(z), Tensor() as weight, Tensor() as bias if self.op is affine:
                z.decode_with(parts, kernels, out, Finish(Affine(weight, bias), *finish[1:]))
            case Stored(a, count), Stored(b) if self.op is Tensor.add_ and finish.addend is None:
                a.decode(parts[:count], kernels, out)
                b.decode_with(parts[count:], kernels, out, finish._replace(addend=out))
            case _:
                return False
        return True

    def _decode_operands(self, parts: Parts, kernels: Kernels, out: Tensor) -> list[Tensor | float]:
        """The first goes into `out`."""
        values: list[Tensor | float] = []
        for operand in self.operands:
            if isinstance(operand, Stored):
                into = torch.empty_like(out) if values else out
                operand.codec.decode(parts[: operand.parts], kernels, into)
                parts = parts[operand.parts :]
                values.append(into)
            else:
                values.append(operand)
        return values


@dataclass(frozen=True, eq=False)
class Masked(Derived):
    """Zero outside a bitmap, which is the last part."""

    inner: Codec

    def precision(self) -> int:
        return self.inner.precision()

    def of_slice(self, dim: int, start: int, rows: int) -> Codec:
        inner = self.inner.of_slice(dim, start, rows)
        return self if inner is self.inner else Masked(inner)

    def decode(self, parts: Parts, kernels: Kernels, out: Tensor) -> None:
        with widened(out) as wide:
            self.inner.decode_with(parts[:-1], kernels, wide, Finish(bitmap=parts[-1]))
