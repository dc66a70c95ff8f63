"""The straight-through estimator: a function's value, with the gradient of the identity."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from regrad._torch.dispatch import uncached
from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.rules.base import SubstituteRule, check_callable, check_choice, check_like


@dataclass(frozen=True)
class StraightThrough(SubstituteRule):
    """Give a layer exactly `fn(tensor)`, and pass the gradient as if it had the tensor itself.

    This holds under `no_grad` too. The stored weights never change.

    Args:
        fn: A function that keeps the tensor's shape, dtype and device.
        on: "weight", or every floating-point tensor that the module takes ("input") or returns
            ("output"), nested ones too. Attention masks are left alone: a further input whose
            name ends in `mask` or is `attn_bias`, or that holds −inf or its dtype's lowest value.
        clip: The gradient is zero where the tensor's magnitude exceeds this.

    Raises:
        TypeError: `fn` is not callable, or `clip` is not a number.
        ValueError: `on` is unknown, `clip` is negative, or the result of `fn` does not fit.
        Unsupported: In the forward pass, `fn` uses a parameter, which would never learn.

    Examples:
        >>> layer = nn.Linear(2, 1, bias=False)
        >>> layer.weight = nn.Parameter(torch.tensor([[0.3, 2.0]]))
        >>> with regrad.apply(layer, regrad.StraightThrough(torch.sign, clip=1)):
        ...     y = layer(torch.tensor([[5.0, 6.0]]))
        >>> y.backward()
        >>> y.item(), layer.weight.grad
        (11.0, tensor([[5., 0.]]))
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
    """Give a function the gradient of the identity: `StraightThrough` for your own code.

    Args:
        fn: A function of one tensor that keeps its shape, dtype and device.
        clip: The gradient is zero where the tensor's magnitude exceeds this.

    Returns:
        A function whose value is exactly `fn(tensor)`. It can be pickled if `fn` can.

    Raises:
        TypeError: `fn` is not callable, or `clip` is not a number.
        ValueError: `clip` is negative or, in a call, the result of `fn` does not fit.
        Unsupported: In a call, `fn` uses a parameter, which would never learn.

    Examples:
        >>> x = torch.tensor([0.4, 1.6], requires_grad=True)
        >>> y = regrad.straight_through(torch.round)(x)
        >>> y.sum().backward()
        >>> y.tolist(), x.grad
        ([0.0, 2.0], tensor([1., 1.]))
    """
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
    if tensor.is_nested and tensor.layout == torch.strided:
        # Few ops take one, so `fn` sees the padded batch, as it does in training.
        padded = _through(fn, clip, torch.nested.to_padded_tensor(tensor, 0.0), what)
        parts = zip(padded.unbind(), tensor.unbind(), strict=True)
        return torch.nested.as_nested_tensor([p[tuple(map(slice, t.shape))] for p, t in parts])
    # The carrier has the right gradient, and then gets the right value behind autograd's back.
    # The usual x + (fn(x) − x).detach() rounds twice, and so is not exactly fn(x).
    with uncached():
        carrier, argument = _carrier(tensor, clip), _values(tensor).clone()
    value = check_like(what, fn(argument), _values(tensor))
    # A scale that is computed from the tensor itself, such as its maximum, has nothing to learn.
    if value.requires_grad and (used := _leaves(value, tensor)) and used - _leaves(tensor):
        raise Unsupported(
            f"{what} uses a tensor that needs a gradient, and would never learn: the gradient "
            "passes around fn. Write the quantiser as a module, with "
            "regrad.straight_through(torch.round) for its rounding alone, and put it on a weight "
            "with torch.nn.utils.parametrize.register_parametrization. Detach a constant"
        )
    with uncached():
        _values(carrier).copy_(value.detach())
    return carrier


def _carrier(tensor: Tensor, clip: float | None) -> Tensor:
    if clip is None:
        return tensor.clone()
    # Clipping by a product keeps an overflow visible to a gradient scaler.
    clipped = tensor * ~(tensor.detach().abs() > clip)
    if tensor.is_nested or clipped.stride() == tensor.stride():
        return clipped
    # A product chooses the stride of a dimension of size 1, from which torch infers the layout.
    return torch.empty_like(tensor).copy_(clipped)


def _values(tensor: Tensor) -> Tensor:
    """A detached alias; of a jagged tensor, its examples one after another."""
    return tensor.detach().values() if tensor.is_nested else tensor.detach()


def _leaves(tensor: Tensor, but_through: Tensor | None = None) -> set[int]:
    """The ids of the tensors that would get a gradient from this one."""
    if tensor.grad_fn is None:
        return {id(tensor)}
    found, waiting = set(), [tensor.grad_fn]
    seen = {None, None if but_through is None else but_through.grad_fn}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions if child is not None]
            if hasattr(node, "variable"):
                found.add(id(node.variable))
    return found


def _check_settings(fn: object, clip: object) -> None:
    check_callable("fn", fn, "of one tensor, such as torch.round")
    if clip is None:
        return
    if isinstance(clip, bool) or not isinstance(clip, Real):
        raise TypeError(f"clip must be a number or None, not {clip!r}")
    if not float(clip) >= 0:
        raise ValueError(f"clip is a magnitude and must be at least 0, not {clip!r}")
