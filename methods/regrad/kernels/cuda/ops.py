"""The kernels' entry points, as the custom ops `torch.ops.regrad.cuda_*`.

dL/dy is (examples, channels, *positions). Every result's shape follows from the arguments' shapes,
nothing waits for the GPU, and the work goes to the current stream of the tensors' device. The
backward ops check shapes, but trust the indices that the selecting ops gave.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import infer_schema, register_fake

from regrad.kernels.cuda import backward, sample, top_k
from regrad.kernels.cuda.geometry import Window
from regrad.kernels.cuda.replay import replayed
from regrad.kernels.cuda.tensors import check, empty_channels_last, empty_gradient

_LIBRARY = torch.library.Library("regrad", "FRAGMENT")


def _op(function: Callable[..., Any]) -> Any:
    """As `torch.library.custom_op`, whose checks on each call take longer than most kernels."""
    name = f"cuda_{function.__name__}"
    _LIBRARY.define(name + infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, replayed(function), "CompositeExplicitAutograd")
    return getattr(torch.ops.regrad, name).default


@_op
def top_entries(grad: Tensor, k: int, by_map: bool) -> Tensor:
    """dL/dy with zeros for all but the k largest magnitudes of each example, or of each map."""
    check(grad=grad)
    return top_k.top_entries(grad, k, grad.shape[2 if by_map else 1 :].numel())


@register_fake(top_entries)
def _(grad: Tensor, k: int, by_map: bool) -> Tensor:
    return grad.new_empty(grad.shape)


@_op
def top_channels(grad: Tensor, k: int) -> Tensor:
    """All channels: first the k with the largest sums of magnitudes, then the rest."""
    check(grad=grad)
    return top_k.top_channels(grad, k)


@register_fake(top_channels)
def _(grad: Tensor, k: int) -> Tensor:
    return grad.new_empty(grad.shape[1], dtype=torch.int32)


@_op
def sample_entries(
    grad: Tensor, starts: Tensor, run_examples: int, keep: float | None, variance: float | None
) -> Tensor:
    """dL/dy with entries sampled by size and divided by their probabilities; zeros for the rest.

    Give the expected fraction `keep` or the relative `variance` to add. Each channel has a running
    sum over every `run_examples` examples; `starts` holds where they begin, in units of 2⁻²⁴.
    """
    check(grad=grad)
    return sample.sample_entries(grad, starts, run_examples, keep, variance)


@register_fake(sample_entries)
def _(grad: Tensor, *_: object) -> Tensor:
    return empty_channels_last(grad)


@_op
def sample_positions(
    grad: Tensor, starts: Tensor, run_examples: int, keep: float | None, variance: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """All positions with the sampled first, their count, and by position its probability or 0."""
    check(grad=grad)
    return sample.sample_positions(grad, starts, run_examples, keep, variance)


@register_fake(sample_positions)
def _(grad: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    positions = grad.new_empty(grad.numel() // grad.shape[1], dtype=torch.int32)
    return positions, positions.new_empty(1), torch.empty_like(positions, dtype=torch.float32)


@_op
def channel_backward(
    grad: Tensor,
    order: Tensor | None,
    kept: int,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    needs: list[bool],
) -> list[Tensor]:
    """Those of dL/dx, dL/dW and dL/db that `needs` asks for; a Linear's three settings are empty.

    They follow from the first `kept` channels of `order` or, without one, from all.
    """
    check(grad=grad, x=x, weight=weight)
    window = Window(stride, padding, dilation)
    return backward.from_channels(grad, order, kept, x, weight, window, needs)


@register_fake(channel_backward)
def _(grad, order, kept, x, weight, stride, padding, dilation, needs):  # type: ignore[no-untyped-def]
    return _empty_gradients(x, weight, needs) + [grad.new_empty(grad.shape[1])] * needs[2]


@_op
def position_backward(
    grad: Tensor,
    positions: Tensor,
    count: Tensor,
    chances: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    needs: list[bool],
) -> list[Tensor]:
    """Those of dL/dx and dL/dW that `needs` asks for, from what `sample_positions` returned."""
    check(grad=grad, x=x, weight=weight)
    window = Window(stride, padding, dilation)
    return backward.from_positions(grad, positions, count, chances, x, weight, window, needs)


@register_fake(position_backward)
def _(grad, positions, count, chances, x, weight, stride, padding, dilation, needs):  # type: ignore[no-untyped-def]
    return _empty_gradients(x, weight, needs)


def _empty_gradients(x: Tensor, weight: Tensor, needs: list[bool]) -> list[Tensor]:
    return [
        empty_gradient(like) for like, wanted in zip((x, weight), needs, strict=False) if wanted
    ]
