"""The rules on one layer, sorted by kind: whether they go together, and as what job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from regrad.compression.scope import Compressor
from regrad.errors import Unsupported
from regrad.layers import label
from regrad.methods.auto import Choice, choose
from regrad.methods.base import Job
from regrad.rules.base import EditRule, GradientRule, Rule, SubstituteRule, WeightRule
from regrad.rules.compress_saved import CompressSaved

# From the outside in: the forward pass meets them in this order, and so does dL/dy.
KINDS = (CompressSaved, SubstituteRule, EditRule, GradientRule, WeightRule)

R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Request:
    """What one handle asks of one layer."""

    name: str
    rule: Rule
    method: str
    paused: bool
    weight_mask: Callable[[Tensor], Tensor | None] | None = None
    compressor: Compressor | None = None  # has a method of its own, and is no part of a Plan


class Plan:
    """Made when a layer's rules change, so that a call has nothing to sort out.

    Rules of one kind keep the order in which they were attached.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.name = requests[-1].name
        self.substitutes = [r.rule for r in requests if isinstance(r.rule, SubstituteRule)]
        self.edits = [(r.name, r.rule) for r in requests if isinstance(r.rule, EditRule)]
        self.gradient_rule = self._only(
            [r.rule for r in requests if isinstance(r.rule, GradientRule)]
        )
        self.weight_rule = self._only([r.rule for r in requests if isinstance(r.rule, WeightRule)])
        self.weight_mask = next((r.weight_mask for r in requests if r.weight_mask), None)

        named = sorted({request.method for request in requests} - {"auto"})
        if len(named) > 1:
            raise Unsupported(
                f"layer {label(self.name)!r} cannot run both {' and '.join(named)}: the rules on "
                "a layer share one method. Name the same one, or use 'auto'"
            )
        self.method = named[0] if named else "auto"

    def choose(
        self,
        layer: nn.Module,
        stock: bool,
        weight: Tensor | None = None,
        shape: torch.Size | None = None,
    ) -> Choice:
        """The method for a call with this weight and this shape of dL/dy; raises if none can."""
        if weight is None:
            weight = next(layer.parameters(), torch.empty(0))
        around = (*self.substitutes, *(rule for _, rule in self.edits))
        inside = self.gradient_rule, self.weight_rule
        job = Job(layer, stock, *inside, weight.dtype, weight.device, shape, around)
        return choose(self.name, job, self.method)

    def _only(self, rules: Sequence[R]) -> R | None:
        if len(rules) > 1:
            raise Unsupported(
                f"layer {label(self.name)!r} already has a rule of the same kind as {rules[-1]}. "
                "A layer takes one rule that selects from dL/dy and one that prunes its weight; "
                "swap a rule with handle.rule = ..."
            )
        return rules[0] if rules else None
