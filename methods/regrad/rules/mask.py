"""Multiply one gradient by a mask."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from regrad._torch.dispatch import uncached
from regrad.core.context import Context
from regrad.core.layers import label, own_parameter
from regrad.core.tensors import expands
from regrad.rules.base import GRADIENTS, EditRule, check_choice, check_mask_names, describe

MaskObserver = Callable[[str, Tensor], None]


@dataclass(frozen=True, eq=False)
class Mask(EditRule):
    """Multiply one gradient of each call of a layer by a mask.

    Args:
        mask: A tensor, a dict of tensors by layer name, or a function `mask(ctx)`. A layer that
            the dict leaves out is not masked. The mask must broadcast to the gradient's shape, be
            on its device, and be `bool`, `float32` or of its dtype. You may refill a tensor: each
            call keeps a copy from its forward pass.
        on: The gradient to mask: "grad_output", "grad_input", "weight_grad" or "bias_grad".
        hold: Where a tensor or dict on "weight_grad" or "bias_grad" is 0, keep the parameter
            bit-identical under any optimizer or wrapper of one. See also `Handle.hold`.

    Raises:
        TypeError: `mask` or `hold` has the wrong type.
        ValueError: `on` is unknown or, once applied, the mask does not fit the layer it names.

    Examples:
        >>> layer = nn.Linear(3, 1)
        >>> with regrad.apply(layer, regrad.Mask(torch.tensor([1.0, 0.0, 1.0]), on="weight_grad")):
        ...     layer(torch.tensor([[5.0, 6.0, 7.0]])).backward()
        >>> layer.weight.grad
        tensor([[5., 0., 7.]])
    """

    mask: Tensor | Mapping[str, Tensor] | Callable[[Context], Tensor]
    on: str = "grad_output"
    hold: bool = True
    _observer: MaskObserver | None = field(default=None, init=False)
    _is_snapshot: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.mask, Mapping):
            for name, mask in self.mask.items():
                if not isinstance(mask, Tensor):
                    raise TypeError(f"mask[{name!r}] must be a tensor, not {type(mask).__name__}")
        elif not isinstance(self.mask, Tensor) and not callable(self.mask):
            raise TypeError(
                "mask must be a dict of tensors by layer name, a tensor or a function mask(ctx), "
                f"not {type(self.mask).__name__}"
            )
        check_choice("on", self.on, list(GRADIENTS))
        if not isinstance(self.hold, bool):
            raise TypeError(f"hold must be True or False, not {self.hold!r}")

    def __repr__(self) -> str:
        if isinstance(self.mask, Mapping):
            shown = f"<{len(self.mask)} by name>"
        else:
            shown = (
                f"<{tuple(self.mask.shape)}>" if isinstance(self.mask, Tensor) else f"{self.mask!r}"
            )
        return f"Mask({shown}, on={self.on!r}{'' if self.hold else ', hold=False'})"

    @property
    def is_fixed(self) -> bool:
        """Whether the mask is a tensor or a dict, and not a function."""
        return isinstance(self.mask, Tensor | Mapping)

    def fixed_for(self, name: str) -> Tensor | None:
        """The layer's tensor; None under a function, or a dict that leaves the layer out."""
        if isinstance(self.mask, Mapping):
            return self.mask.get(name)
        return self.mask if isinstance(self.mask, Tensor) else None

    def change(self, grad: Tensor, ctx: Context) -> Tensor:
        if not isinstance(self.mask, Tensor | Mapping):
            mask = self.mask(ctx)
        elif (fixed := self.fixed_for(ctx.name)) is not None:
            mask = fixed
        else:
            return grad
        self.check_fits(ctx.name, mask, grad)
        if self._observer is not None:
            self._observer(ctx.name, mask)
        # A product, not a choice: 0 × inf is NaN, so a gradient scaler still sees an overflow.
        return (grad * mask).to(grad.dtype)

    @property
    def reads_context(self) -> bool:
        return not self.is_fixed

    @property
    def needs_unscaled_grad(self) -> bool:
        return type(self).change is not Mask.change

    def snapshot(self, name: str) -> Self:
        if self._is_snapshot or not self.is_fixed:
            return self
        mask = self.fixed_for(name)
        with uncached():
            return self._with(mask={} if mask is None else mask.clone(), _is_snapshot=True)

    def watched(self, observer: MaskObserver) -> Self:
        """The same rule, with `observer(layer name, mask)` seeing each mask that is used."""
        return self._with(_observer=observer)

    def _with(self, **changes: Any) -> Self:
        twin = copy(self)
        vars(twin).update(changes)
        return twin

    def check_names(self, names: Collection[str]) -> None:
        check_mask_names(self.mask, names)

    def check_layer(self, name: str, layer: nn.Module) -> None:
        super().check_layer(name, layer)
        mask, parameter = self.fixed_for(name), own_parameter(layer, GRADIENTS[self.on])
        if mask is not None and parameter is not None and not nn.parameter.is_lazy(parameter):
            # The shape alone: the model may yet move to the mask's device.
            self.check_fits(name, mask, parameter, placed=False)

    def check_fits(self, name: str, mask: object, grad: Tensor, placed: bool = True) -> None:
        """Raise unless `mask` can multiply `grad`. Without `placed`, only the shape counts."""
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
