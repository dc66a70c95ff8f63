"""The rules on one layer, sorted by kind: whether they go together, and as what job."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from regrad.compression.scope import Compressor
from regrad.errors import Unsupported
from regrad.core.layers import label
from regrad.methods.auto import Choice, choose
from regrad.methods.base import Job
from regrad.core.ops import Op
from regrad.rules.base import EditRule, GradientRule, Rule, SubstituteRule, WeightRule
from regrad.compression.rule import CompressSaved
from regrad.runtime.saved_model import Group

# From the outside in: the forward pass meets them in this order, and so does dL/dy.
KINDS = (CompressSaved, SubstituteRule, EditRule, GradientRule, WeightRule)

R = TypeVar("R", bound=Rule)


_ON_PARAMETERS = ("weight", "weight_grad", "bias_grad")


@dataclass(frozen=True)
class Request:
    """What one handle asks of one layer."""

    name: str
    rule: Rule
    method: str
    group: Group
    paused: bool = False
    weight_mask: Callable[[Tensor], Tensor | None] | None = None
    compressor: Compressor | None = None  # has a method of its own, and is no part of a Plan
    inside_block: bool = False  # for a call that does not come through the block's own

    @staticmethod
    def of(group: Group, name: str, method: str) -> "Request":
        mask = partial(group.mask, name) if isinstance(group.rule, WeightRule) else None
        return Request(name, group.rule, method, group, weight_mask=mask)


def acts_on_parameters(rule: Rule) -> bool:
    """Whether the rule needs no more of a layer than its weight or bias."""
    return getattr(rule, "on", None) in _ON_PARAMETERS


class Plan:
    """Made when a layer's rules change, so that a call has nothing to sort out.

    Rules of one kind keep the order in which they were attached.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.name, self._requests = requests[-1].name, requests
        self.changes_forward = any(request.rule.changes_forward for request in requests)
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
        self.changes_output = bool(
            self.gradient_rule
            or any(rule.on == "output" for rule in self.substitutes)
            or any(rule.on == "grad_output" or rule.reads_context for _, rule in self.edits)
        )
        self._choices: dict[bool, tuple[object, Choice]] = {}

    @cached_property
    def on_parameters(self) -> "Plan | None":
        """The part that needs only the weight and bias; this very plan if that is all of it."""
        part = [request for request in self._requests if acts_on_parameters(request.rule)]
        return self if len(part) == len(self._requests) else Plan(part) if part else None

    def snapshot(self) -> "Plan":
        """Unaffected by later writes to a rule's tensors."""
        twin = copy(self)
        twin.edits = [(name, cast(EditRule, rule.snapshot(name))) for name, rule in self.edits]
        for request in self._requests:
            if request.weight_mask and getattr(request.rule, "mask", None) is not None:
                masks = request.group.masks.snapshot(request.name)  # type: ignore[attr-defined]
                twin.weight_mask = partial(masks, request.name)
        return twin

    def choice_for(
        self, layer: nn.Module, stock: bool, call: tuple[Op, Tensor, Tensor] | None = None
    ) -> Choice:
        """The method for the layer, or for one (op, input, weight) of it; raises if none can."""
        seen: object = type(layer), stock
        if call:
            op, x, weight = call
            seen = seen, weight.dtype, weight.device, weight.shape, x.shape
        last = self._choices.get(call is None)
        if last is None or last[0] != seen:
            operands = (weight, op.rough_output_shape(x, weight)) if call else ()
            last = self._choices[call is None] = seen, self._choose(layer, stock, *operands)
        return last[1]

    def _choose(
        self,
        layer: nn.Module,
        stock: bool,
        weight: Tensor | None = None,
        shape: torch.Size | None = None,
    ) -> Choice:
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


@dataclass(frozen=True)
class Rules:
    """All that is active on a layer."""

    plan: Plan | None = None
    no_grad_plan: Plan | None = None
    block: Request | None = None

    @staticmethod
    def of(active: Sequence[Request]) -> "Rules":
        if not active:
            return NO_RULES
        blocks = sorted((r for r in active if r.compressor), key=lambda r: r.inside_block)
        planned = [request for request in active if not request.compressor]
        # Weight rules run under no_grad whether or not they change the output: checkpointing needs
        # its two forward passes to draw the same random numbers.
        always = [r for r in planned if r.weight_mask or r.rule.changes_forward]
        plan, no_grad_plan = (Plan(part) if part else None for part in (planned, always))
        return Rules(plan, no_grad_plan, blocks[0] if blocks else None)

    @property
    def plan_now(self) -> Plan | None:
        return self.plan if torch.is_grad_enabled() else self.no_grad_plan

    def snapshot(self) -> "Rules":
        return replace(self, plan=self.plan.snapshot()) if self.plan else self


NO_RULES = Rules()
