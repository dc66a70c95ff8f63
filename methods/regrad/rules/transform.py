"""Any function of one gradient."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from regrad.core.context import Context
from regrad.rules.base import GRADIENTS, EditRule, check_callable, check_choice


@dataclass(frozen=True)
class Transform(EditRule):
    """Replace one gradient of each call of a layer by `fn(grad, ctx)`, on `EditRule`'s terms.

    Args:
        fn: Returns a tensor of the gradient's shape, dtype and device, and leaves `grad` unchanged.
        on: The gradient to replace: "grad_output", "grad_input", "weight_grad" or "bias_grad".

    Raises:
        TypeError: `fn` is not callable or, in the backward pass, returns no tensor.
        ValueError: `on` is unknown or, in the backward pass, the result does not fit.

    Examples:
        >>> layer = nn.Linear(3, 1)
        >>> clip = regrad.Transform(lambda grad, ctx: grad.clamp(-1, 1), on="weight_grad")
        >>> with regrad.apply(layer, clip):
        ...     layer(torch.tensor([[-5.0, 0.5, 7.0]])).backward()
        >>> layer.weight.grad
        tensor([[-1.0000,  0.5000,  1.0000]])
    """

    fn: Callable[[Tensor, Context], Tensor]
    on: str = "grad_output"

    def __post_init__(self) -> None:
        check_callable("fn", self.fn, "fn(grad, ctx)")
        check_choice("on", self.on, list(GRADIENTS))

    def change(self, grad: Tensor, ctx: Context) -> Tensor:
        return self.fn(grad, ctx)
