"""Any function of one gradient."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from regrad.core.context import Context
from regrad.rules.base import GRADIENTS, EditRule, check_callable, check_choice


@dataclass(frozen=True)
class Transform(EditRule):
    """Replace one gradient of each call by `fn(grad, ctx)`.

    `on` is "grad_output", "grad_input", "weight_grad" or "bias_grad".
    """

    fn: Callable[[Tensor, Context], Tensor]
    on: str = "grad_output"

    def __post_init__(self) -> None:
        check_callable("fn", self.fn, "fn(grad, ctx)")
        check_choice("on", self.on, list(GRADIENTS))

    def change(self, grad: Tensor, ctx: Context) -> Tensor:
        return self.fn(grad, ctx)
