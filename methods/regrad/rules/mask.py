"""Multiply one gradient by a mask."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from regrad.context import Context
from regrad.layers import label
from regrad.rules.base import GRADIENTS, EditRule, check_choice, describe
from regrad.tensors import expands


@dataclass(frozen=True, eq=False)
class Mask(EditRule):
    """Multiply one gradient of each call by `mask`, a tensor or a function `mask(ctx)`.

    `on` is "grad_output", "grad_input", "weight_grad" or "bias_grad". The mask must broadcast to
    that gradient's shape.
    """

    mask: Tensor | Callable[[Context], Tensor]
    on: str = "grad_output"

    def __post_init__(self) -> None:
        if not isinstance(self.mask, Tensor) and not callable(self.mask):
            raise TypeError(
                f"mask must be a tensor or a function mask(ctx), not {type(self.mask).__name__}. "
                "For a mask by layer, write lambda ctx: masks[ctx.name]"
            )
        check_choice("on", self.on, list(GRADIENTS))

    def __repr__(self) -> str:
        shown = f"<{tuple(self.mask.shape)}>" if isinstance(self.mask, Tensor) else repr(self.mask)
        return f"Mask({shown}, on={self.on!r})"

    def change(self, grad: Tensor, ctx: Context) -> Tensor:
        mask = self.mask if isinstance(self.mask, Tensor) else self.mask(ctx)
        self.check_fits(ctx.name, mask, grad)
        # A product, not a choice: 0 × inf is NaN, so a gradient scaler still sees an overflow.
        return (grad * mask).to(grad.dtype)

    @property
    def reads_context(self) -> bool:
        return not isinstance(self.mask, Tensor)

    def watched(self, observer: Callable[[str, Tensor], None]) -> Self:
        """The same rule. If the mask is a function, `observer(layer name, mask)` sees each one."""
        if isinstance(make := self.mask, Tensor):
            return self

        def observed(ctx: Context) -> Tensor:
            if isinstance(mask := make(ctx), Tensor):
                observer(ctx.name, mask)
            return mask

        twin = copy(self)
        vars(twin)["mask"] = observed
        return twin

    def check_layer(self, name: str, layer: nn.Module) -> None:
        super().check_layer(name, layer)
        # The shape alone: the model may yet move to the mask's device.
        parameter = dict(layer.named_parameters(recurse=False)).get(GRADIENTS[self.on])
        known = parameter is not None and not nn.parameter.is_lazy(parameter)
        if parameter is not None and known and isinstance(self.mask, Tensor):
            self.check_fits(name, self.mask, parameter, placed=False)

    def check_fits(self, name: str, mask: object, grad: Tensor, placed: bool = True) -> None:
        what = f"layer {label(name)!r}: the mask on {self.on}"
        if not isinstance(mask, Tensor):
            raise TypeError(f"{what} is {type(mask).__name__}; expected {describe(grad)}")
        if not expands(mask.shape, grad.shape):
            raise ValueError(
                f"{what} has shape {tuple(mask.shape)}; expected {tuple(grad.shape)}, or a shape "
                "that broadcasts to it"
            )
        # float32 always fits, so that one mask serves with autocast and without.
        dtypes = dict.fromkeys((torch.bool, torch.float32, grad.dtype))
        if placed and mask.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"{what} has dtype {mask.dtype}; expected {expected}")
        if placed and mask.device != grad.device:
            raise ValueError(f"{what} is on device {mask.device}; expected {grad.device}")
