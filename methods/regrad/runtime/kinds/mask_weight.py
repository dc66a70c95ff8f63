"""Rules that mask the weight. A request's state draws the mask, and the method applies it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from regrad.core.layers import Layers, select_layers
from regrad.core.linear_map import stock_mask
from regrad.rules.base import WeightRule
from regrad.runtime.invocation import StockInvocation
from regrad.runtime.kind import KINDS, Group, LayerKind, Request, RuleCall, with_projections


class MaskingWeight(LayerKind):
    depth = 50
    replaces_backward = spans_layers = True

    def select_layers(self, rule: Any, model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
        return with_projections(model, select_layers(model, layers))

    def bind(self, group: Group) -> Any:
        assert isinstance(group.rule, WeightRule)
        return group.rule.bind(group.layers)

    def state_for(self, group: Group, name: str) -> Any:
        return lambda weight: group.shared(name, weight)

    def snapshot(self, request: Request) -> Request:
        masks = request.group.shared.snapshot(request.name)
        same = masks is request.group.shared or isinstance(request.state, partial)
        return request if same else replace(request, state=partial(masks, request.name))

    def runs_without_grad(self, rule: Any) -> bool:
        return True  # checkpointing needs its two forward passes to draw the same random numbers

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        invocation, mask = call.invocation, None
        if (weight := invocation.stored_parameter("weight")) is not None:
            mask = requests[0].state(weight)
        if weight is not None and mask is not None:
            mask = mask.to(weight.device)  # a replica's is another
            if isinstance(invocation, StockInvocation):
                mask = stock_mask(invocation.layer, mask)
        call.linear_map = partial(call.by_method, mask)
        return inner()


KINDS.register(WeightRule)(MaskingWeight())
