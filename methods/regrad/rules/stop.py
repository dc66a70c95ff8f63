"""No gradient at all: None, not zeros."""

from dataclasses import dataclass

from torch import Tensor

from regrad.rules.base import SubstituteRule, check_choice


@dataclass(frozen=True)
class Stop(SubstituteRule):
    """Cut the connection through a layer's "input" or "weight", so nothing behind it runs."""

    on: str = "input"

    def __post_init__(self) -> None:
        check_choice("on", self.on, ("input", "weight"))

    def substitute(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.detach()
