"""The rules on one layer, sorted by kind: whether they go together, and by which method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from regrad.core.layers import label
from regrad.core.ops import Op
from regrad.core.tensors import is_plain
from regrad.errors import Unsupported
from regrad.methods import METHODS
from regrad.methods.auto import OWN_METHODS, Choice, choose, owner_among
from regrad.methods.base import Job
from regrad.rules.base import GradientRule, WeightRule
from regrad.runtime.kind import BlockKind, Kind, LayerKind, Request

K = TypeVar("K", bound=Kind)

IN_EVAL_MODE = Choice("exact", "in eval mode, passes='both' is the plain float layer")


class Plan:
    """Made when a layer's rules change, so that a call has nothing to sort out."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.name, self._requests = requests[-1].name, requests
        self.stages = by_kind(requests, LayerKind)  # type: ignore[type-abstract]
        self.rules = [request.rule for _, stage in self.stages for request in stage]
        self.changes_forward = any(rule.changes_forward for rule in self.rules)
        self.stock_backward = not any(kind.replaces_backward for kind, _ in self.stages)
        # The two that methods compute.
        self.gradient_rule = next((r for r in self.rules if isinstance(r, GradientRule)), None)
        self.weight_rule = next((r for r in self.rules if isinstance(r, WeightRule)), None)
        owner = owner_among(self.rules)
        self.methods = OWN_METHODS.find(owner) or METHODS
        self.rounds_output = bool(owner and owner.changes_forward)

        named = sorted({request.method for request in requests} - {"auto"})
        if len(named) > 1:
            raise Unsupported(
                f"layer {label(self.name)!r} cannot run both {' and '.join(named)}: the rules on "
                "a layer share one method. Name the same one, or use 'auto'"
            )
        self.method = named[0] if named else "auto"
        # Never under `auto`, which chooses by shape and must be ready for create_graph.
        self.fits_a_graph = bool(named and self.gradient_rule and len(self.rules) == 1)
        self._choices: dict[bool, tuple[object, Choice]] = {}

    @cached_property
    def on_parameters(self) -> "Plan | None":
        """The part that needs only the weight and bias; this very plan if that is all of it."""
        part = [
            r for kind, stage in self.stages for r in stage if kind.needs_only_parameters(r.rule)
        ]
        return self if len(part) == len(self._requests) else Plan(part) if part else None

    def snapshot(self) -> "Plan":
        """Unaffected by later writes to a rule's tensors."""
        requests = [request.group.kind.snapshot(request) for request in self._requests]
        if all(ours is given for ours, given in zip(requests, self._requests, strict=True)):
            return self
        twin = Plan(requests)
        twin._choices = self._choices
        return twin

    def is_off_in_eval(self, layer: nn.Module) -> bool:
        """Whether the layer's present mode makes its linear map the stock one, in both passes."""
        return self.rounds_output and not layer.training

    def choice_for(
        self, layer: nn.Module, stock: bool, call: tuple[Op, Tensor, Tensor] | None = None
    ) -> Choice:
        """The method for the layer, or for one (op, input, weight) of it; raises if none can."""
        seen: object = type(layer), stock
        if call:
            op, x, weight = call
            plain = is_plain(x) and is_plain(weight)
            seen = seen, op, plain, weight.dtype, weight.device, weight.shape, x.shape
        last = self._choices.get(call is None)
        if last is None or last[0] != seen:
            operands = (weight, op.rough_output_shape(x, weight), op, plain) if call else ()
            last = self._choices[call is None] = seen, self._choose(layer, stock, *operands)
        return last[1]

    def _choose(
        self,
        layer: nn.Module,
        stock: bool,
        weight: Tensor | None = None,
        shape: torch.Size | None = None,
        op: Op | None = None,
        plain: bool = True,
    ) -> Choice:
        if weight is None:
            weight = next(layer.parameters(), torch.empty(0))
        inside = self.gradient_rule, self.weight_rule
        around = tuple(rule for rule in self.rules if not any(rule is each for each in inside))
        job = Job(layer, stock, *inside, weight.dtype, weight.device, shape, around, op, plain)
        return choose(self.name, job, self.method)


@dataclass(frozen=True)
class Rules:
    """All that is active on a layer."""

    name: str = ""
    plan: Plan | None = None
    no_grad_plan: Plan | None = None
    blocks: tuple[tuple[BlockKind, Request], ...] = ()

    @staticmethod
    def of(active: Sequence[Request]) -> "Rules":
        """Raises if they do not go together."""
        if not active:
            return NO_RULES
        blocks = by_kind(active, BlockKind)  # type: ignore[type-abstract]
        kinds: list[tuple[Any, Request]] = [(request.group.kind, request) for request in active]
        planned = [(kind, request) for kind, request in kinds if isinstance(kind, LayerKind)]
        always = [request for kind, request in planned if kind.runs_without_grad(request.rule)]
        plan = Plan([request for _, request in planned]) if planned else None
        return Rules(
            plan.name if plan else active[-1].name,
            plan,
            Plan(always) if always else None,
            tuple((kind, min(stage, key=lambda r: r.inside_block)) for kind, stage in blocks),
        )

    @property
    def plan_now(self) -> Plan | None:
        return self.plan if torch.is_grad_enabled() else self.no_grad_plan

    def snapshot(self) -> "Rules":
        return replace(self, plan=self.plan.snapshot()) if self.plan else self


NO_RULES = Rules()


def by_kind(requests: Sequence[Request], base: type[K]) -> list[tuple[K, list[Request]]]:
    """From the outside in. Rules of one kind keep the order in which they were attached."""
    stages: dict[K, list[Request]] = {}
    for request in requests:
        if isinstance(kind := request.group.kind, base):
            stages.setdefault(kind, []).append(request)
    for kind, stage in stages.items():
        own = [request for request in stage if not request.inside_block]
        if len(own) > 1 and not kind.stacks:
            raise Unsupported(
                f"layer {label(own[-1].name)!r} already has a {type(own[0].rule).__name__}, and "
                f"takes no second rule of the same kind, such as {own[-1].rule}. Swap a rule with "
                "handle.rule = ..."
            )
    return sorted(stages.items(), key=lambda stage: stage[0].depth)
