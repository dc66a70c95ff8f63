"""Run a model once, and keep what went into each layer and the gradient that came back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.containers import swapped, tensors_in
from regrad.core.copies import detached, same_randomness
from regrad.runtime.attachment import Attachment
from regrad.runtime.borrowing.borrowed import plain


@dataclass
class LayerCall:
    layer: nn.Module  # or the stand-in for a parent's use of its weight
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
    dtype: torch.dtype | None = None  # of the output
    method: str = ""
    grad: Tensor | None = None
    like_output: Callable[[], Tensor] | None = None
    # The model may turn autocast on or off around the layer.
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext

    def invent_grad(self) -> None:
        """Give a call that no gradient reached a random one."""
        if self.grad is None and self.like_output:
            with same_randomness():
                self.grad = self.like_output().normal_()


def main_output(output: Any) -> Tensor | None:
    """What the check follows of a layer's output: its first floating-point tensor."""
    return next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None)


@contextmanager
def record_calls(attachments: Mapping[str, Attachment]) -> Iterator[dict[str, list[LayerCall]]]:
    """Every call that the block makes of each of these layers, in order."""
    recorders = {name: _Recorder(each) for name, each in attachments.items()}
    with ExitStack() as hooks:
        for name, attachment in attachments.items():
            layer, recorder = attachment.layer, recorders[name]
            # Ahead of the user's hooks: theirs run again before a replayed call, and not after it.
            before = layer.register_forward_pre_hook(
                recorder.before, with_kwargs=True, prepend=True
            )
            hooks.enter_context(before)
            hooks.enter_context(layer.register_forward_hook(recorder.after, prepend=True))
            attachment.lender.witness = recorder.use
            hooks.callback(setattr, attachment.lender, "witness", None)
        yield {name: recorder.calls for name, recorder in recorders.items()}


class _Recorder:
    def __init__(self, attachment: Attachment) -> None:
        self.calls: list[LayerCall] = []
        self._attachment = attachment
        self._open: list[LayerCall] = []

    def before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls.append(LayerCall(layer, detached(plain((args, kwargs)))))
        self._open.append(self.calls[-1])

    def after(self, layer: nn.Module, args: Any, output: Any) -> Any:
        call = self._open.pop()
        if (main := main_output(output)) is None:
            return output
        assert self._attachment.choice
        call.dtype, call.method = main.dtype, self._attachment.choice.method
        if torch.amp.is_autocast_available(device := main.device.type):
            state = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            call.autocast = partial(torch.autocast, device, *state, cache_enabled=False)
        call.like_output = partial(torch.empty, main.shape, dtype=main.dtype, device=main.device)
        if not main.requires_grad:
            return output
        followed = main.clone()  # an in-place op would bypass a hook on a view
        followed.register_hook(lambda grad: setattr(call, "grad", grad))
        return swapped(output, main, followed)

    def use(self, use: nn.Module, inputs: tuple[Tensor, ...], run: Callable[..., Any]) -> Any:
        self.before(use, inputs, {})
        output = self.after(use, inputs, run(*inputs))
        for name, tensor in use._parameters.items():  # a parametrised one is no leaf
            if tensor is not None and not tensor.is_leaf:
                use._parameters[name] = nn.Parameter(tensor.detach())
        return output
