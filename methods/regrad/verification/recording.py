"""Run a model once, and keep what went into each layer and the gradient that came back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.copies import detached, same_randomness
from regrad.handle import Handle
from regrad.nested import swapped, tensors_in


@dataclass
class LayerCall:
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
    dtype: torch.dtype | None = None  # of the output
    method: str = ""
    grad: Tensor | None = None
    like_output: Callable[[], Tensor] | None = None

    def invent_grad(self) -> None:
        """Give a call that no gradient reached a random one."""
        if self.grad is None and self.like_output:
            with same_randomness():
                self.grad = self.like_output().normal_()


def main_output(output: Any) -> Tensor | None:
    """What the check follows of a layer's output: its first floating-point tensor."""
    return next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None)


@contextmanager
def record_calls(
    layers: Mapping[str, nn.Module], handle: Handle
) -> Iterator[dict[str, list[LayerCall]]]:
    """Every call that the block makes of each layer, in order."""
    calls: dict[str, list[LayerCall]] = {name: [] for name in layers}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            _record(layer, calls[name], hooks, partial(lambda name: handle.methods[name], name))
        yield calls


def _record(
    layer: nn.Module, calls: list[LayerCall], hooks: ExitStack, method: Callable[[], str]
) -> None:
    open_calls: list[LayerCall] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(LayerCall(detached((args, kwargs))))
        open_calls.append(calls[-1])

    def after(_: nn.Module, args: Any, output: Any) -> Any:
        call = open_calls.pop()
        if (main := main_output(output)) is None:
            return output
        call.dtype, call.method = main.dtype, method()
        call.like_output = partial(torch.empty, main.shape, dtype=main.dtype, device=main.device)
        if not main.requires_grad:
            return output
        followed = main.clone()  # an in-place op would bypass a hook on a view
        followed.register_hook(lambda grad: setattr(call, "grad", grad))
        return swapped(output, main, followed)

    # Ahead of the user's hooks: theirs run again before a replayed call, and not after it.
    hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
    hooks.enter_context(layer.register_forward_hook(after, prepend=True))
