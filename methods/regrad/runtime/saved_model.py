"""How a copy or a pickle of a model carries the rules that change its forward pass.

Users' saved models name `revive`, `Carried` and `Group`, so these keep their place and fields.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from regrad.core.copies import WITHOUT_RULES
from regrad.rules.base import Rule, WeightMasks, WeightRule


@dataclass(eq=False)
class Group:
    """One handle's rule, and the layers that it may rank together."""

    rule: Rule
    layers: dict[str, nn.Module]

    @cached_property
    def masks(self) -> WeightMasks:
        assert isinstance(self.rule, WeightRule)
        return self.rule.bind(self.layers)

    def mask(self, name: str, weight: Tensor) -> Tensor | None:
        return self.masks(name, weight)  # bound late: a copy's layers are made one by one

    def __reduce__(self) -> tuple[Any, ...]:
        layers = self.layers if isinstance(self.rule, WeightRule) else {}
        return Group, (self.rule, {}), {"layers": layers}  # they lead back here


@dataclass
class Carried:
    """One rule on one layer."""

    group: Group
    name: str
    method: str
    projection: str  # which of an attention module's projections, or "" for the module itself

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Carried | None":
        if WITHOUT_RULES in memo:
            return None
        return Carried(deepcopy(self.group, memo), self.name, self.method, self.projection)


def revive(build: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """An empty module that takes its state together with its rules."""
    module = build(*arguments)

    def set_state(given: tuple[Any, list[Carried]]) -> None:
        state, carried = given
        del vars(module)["__setstate__"]
        if state is not None:
            module.__setstate__(state)
        carry(module, carried)

    vars(module)["__setstate__"] = set_state
    return module


def carry(module: nn.Module, carried: list[Carried]) -> None:
    from regrad.runtime.attachment import Attachment

    for each in filter(None, carried):
        Attachment.inherit(module, each)
