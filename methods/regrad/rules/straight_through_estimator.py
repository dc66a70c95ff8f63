"""The straight-through estimator: a function's value, with the gradient of the identity."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from regrad.layers import label
from regrad.rules.base import SubstituteRule, check_callable, check_choice, check_like


@dataclass(frozen=True)
class StraightThrough(SubstituteRule):
    """The layer sees exactly `fn(tensor)` for its "weight", "input" or "output".

    The gradient passes as if it had not, and is zero where the tensor's magnitude exceeds `clip`.
    """

    fn: Callable[[Tensor], Tensor] = torch.round
    on: str = "weight"
    clip: float | None = None

    def __post_init__(self) -> None:
        _check_settings(self.fn, self.clip)
        check_choice("on", self.on, ("weight", "input", "output"))

    @property
    def changes_forward(self) -> bool:
        return True

    def substitute(self, name: str, tensor: Tensor) -> Tensor:
        return _through(self.fn, self.clip, tensor, f"layer {label(name)!r}: fn({self.on})")


def straight_through(
    fn: Callable[[Tensor], Tensor], clip: float | None = None
) -> Callable[[Tensor], Tensor]:
    """`fn` with the gradient of the identity, or zero where the magnitude exceeds `clip`."""
    _check_settings(fn, clip)
    return _Through(fn, clip)


@dataclass(frozen=True)
class _Through:
    """Unlike a closure, it can be saved with a model."""

    fn: Callable[[Tensor], Tensor]
    clip: float | None

    def __call__(self, tensor: Tensor) -> Tensor:
        return _through(self.fn, self.clip, tensor, "straight_through: fn(tensor)")


def _through(
    fn: Callable[[Tensor], Tensor], clip: float | None, tensor: Tensor, what: str
) -> Tensor:
    # The carrier has the right gradient, and then gets the right value behind autograd's back.
    # The usual x + (fn(x) − x).detach() rounds twice, and so is not exactly fn(x).
    # Clipping by a product keeps an overflow visible to a gradient scaler.
    carrier = tensor.clone() if clip is None else tensor * ~(tensor.detach().abs() > clip)
    with torch.no_grad():
        carrier.detach().copy_(check_like(what, fn(tensor.detach().clone()), tensor))
    return carrier


def _check_settings(fn: object, clip: object) -> None:
    check_callable("fn", fn, "of one tensor, such as torch.round")
    if clip is None:
        return
    if isinstance(clip, bool) or not isinstance(clip, Real):
        raise TypeError(f"clip must be a number or None, not {clip!r}")
    if not float(clip) >= 0:
        raise ValueError(f"clip is a magnitude and must be at least 0, not {clip!r}")
