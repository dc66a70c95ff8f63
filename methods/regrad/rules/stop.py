"""No gradient at all: None, not zeros."""

from dataclasses import dataclass

from torch import Tensor

from regrad.rules.base import SubstituteRule, check_choice


@dataclass(frozen=True)
class Stop(SubstituteRule):
    """Cut the gradient through a layer's input or weight, so that the ops behind it do not run.

    The gradient is None, not zeros. What can be reached another way, such as through a skip
    connection, still gets that part of its gradient.

    Args:
        on: "input" cuts every tensor argument. "weight" leaves the bias learning.

    Raises:
        ValueError: `on` is unknown.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        >>> with regrad.apply(model, regrad.Stop(on="input"), layers="1"):
        ...     model(torch.ones(1, 2)).backward()
        >>> model[0].bias.grad, model[1].bias.grad
        (None, tensor([1.]))
    """

    on: str = "input"

    def __post_init__(self) -> None:
        check_choice("on", self.on, ("input", "weight"))

    def substitute(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.detach()
