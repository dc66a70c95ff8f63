"""The two kinds of rule: those that change dL/dy, and those that change the weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from torch import Tensor, nn

from regrad.errors import near


class Rule:
    """What changes in a layer's backward pass."""


class Incoming(NamedTuple):
    """The dL/dy from which each of a layer's gradients follows."""

    input: Tensor
    weight: Tensor
    bias: Tensor


class GradientRule(Rule, ABC):
    """Changes dL/dy, which it sees as (examples, channels, *positions)."""

    @abstractmethod
    def select(self, grad: Tensor) -> Tensor:
        """A boolean mask of what is kept. A size of 1 along a dimension covers all of it."""

    @abstractmethod
    def incoming(self, grad: Tensor, kept: Tensor) -> Incoming:
        """Where two gradients follow from the same dL/dy, they get the same object."""

    @abstractmethod
    def allows(self, grad: Tensor, kept: Tensor) -> bool:
        """Whether `kept`, which a method chose, is a selection that this rule could make."""

    @property
    def treats_bias_apart(self) -> bool:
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
