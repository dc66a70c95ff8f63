"""The two kinds of rule: those that change dL/dy, and those that change the weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrad.errors import near


class Rule:
    """What changes in a layer's backward pass."""

    def caveat(self, layer: nn.Module) -> str | None:
        """What a user would want to be warned of, on this layer."""
        return None


class Pick(NamedTuple):
    """What is kept of dL/dy. A size of 1 along a dimension covers all of it."""

    mask: Tensor
    probability: Tensor | None = None  # with which each was kept, if that was left to chance

    def of(self, grad: Tensor) -> Tensor:
        if self.probability is not None:
            grad = (grad / self.probability.where(self.mask, 1)).to(grad.dtype)
        return grad.where(self.mask, 0)


class Selection(NamedTuple):
    """The picks that dL/dx and dL/dW follow from: one object, where they are the same."""

    input: Pick
    weight: Pick


class GradientRule(Rule, ABC):
    """Changes dL/dy, which it sees as (examples, channels, *positions)."""

    @abstractmethod
    def select(self, grad: Tensor) -> Selection: ...

    @abstractmethod
    def allows(self, grad: Tensor, selection: Selection) -> bool:
        """Whether the masks, which a method chose, are ones that this rule could choose."""

    @abstractmethod
    def share(self, shape: torch.Size | None) -> float:
        """About what share is kept of a dL/dy of this shape; 0 where that cannot be known."""

    def probabilities(self, grad: Tensor) -> tuple[Tensor, Tensor] | None:
        """For a random rule, the chance of being kept for dL/dx and for dL/dW."""
        return None

    @property
    def treats_weight_apart(self) -> bool:
        """Whether dL/dW has another pick than dL/dx."""
        return False

    @property
    def treats_bias_apart(self) -> bool:
        """Whether dL/db is exact; otherwise it follows from the pick for dL/dW."""
        return False


# (layer name, weight) -> a boolean mask of the weights that stay, or None for all of them.
WeightMasks = Callable[[str, Tensor], Tensor | None]


class WeightRule(Rule, ABC):
    """Masks the weight that dL/dx is computed with."""

    @abstractmethod
    def bind(self, layers: Mapping[str, nn.Module]) -> WeightMasks:
        """The masks for these layers; asked once for each call of a layer."""

    @property
    def changes_forward(self) -> bool:
        return False


def check_share(name: str, value: object, *, zero: bool) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 <= float(value) <= 1 and (zero or value != 0)):
        raise ValueError(f"{name} is a share in {'[' if zero else '('}0, 1], not {value!r}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}. {near(str(value), choices)}")
