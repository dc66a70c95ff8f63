"""A layer's shape, for which the kernels are compiled. A Linear is a 1×1 filter on one pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Axis:
    """How the filter moves along the input's height or width.

    Pixels whose index leaves the same remainder by the stride, their phase, meet the same taps.
    """

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """From the filter's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """No window lies on a pixel from here on."""
        return min(self.size, (self.outputs - 1) * self.stride + self.span - self.padding)

    @property
    def period(self) -> int:
        """The distance between taps of one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phase_taps(self) -> int:
        """The most taps that a phase has."""
        return -(-self.taps // self.period)

    @property
    def phase_size(self) -> int:
        """The most pixels that a phase has."""
        return -(-self.size // self.stride)


class Window(NamedTuple):
    """A Conv2d's settings; all empty for a Linear."""

    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()


def axes(grad: torch.Size, x: torch.Size, weight: torch.Size, window: Window) -> tuple[Axis, Axis]:
    """Height and width. Raises unless the shapes belong together, as the kernels take on trust."""
    dims = 2 if window.stride else 0
    fit = (
        len(grad) == len(x) == len(weight) == dims + 2
        and all(len(setting) == dims for setting in window)
        and (grad[0], grad[1], x[1]) == (x[0], weight[0], weight[1])
    )
    found = list(map(Axis, x[2:], grad[2:], weight[2:], *window))
    if not fit or not all(map(_is_possible, found)):
        raise ValueError(
            f"grad {tuple(grad)}, x {tuple(x)} and weight {tuple(weight)} do not fit "
            f"{window if dims else 'a Linear layer'}"
        )
    return (found[0], found[1]) if dims else (Axis(), Axis())


def _is_possible(axis: Axis) -> bool:
    return (
        min(axis.stride, axis.dilation, axis.padding + 1) >= 1
        and axis.outputs == (axis.size + 2 * axis.padding - axis.span) // axis.stride + 1
    )
