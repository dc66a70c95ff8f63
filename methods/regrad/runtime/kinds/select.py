"""Rules that select from dL/dy. The layer's method computes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from regrad.methods.hooks import hook_output
from regrad.rules.base import GradientRule
from regrad.runtime.kind import KINDS, LayerKind, Request, RuleCall


class Selecting(LayerKind):
    depth = 40
    replaces_backward = True

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        if call.stock:
            call.linear_map = partial(call.by_method, None)
            return inner()
        invocation = call.invocation
        invocation.copy_if_in_place(new_values=False)
        output = inner()
        name, layer, rule = invocation.name, invocation.layer, requests[0].rule
        return hook_output(name, layer, output, rule, call.observer, invocation.wrote(output))


KINDS.register(GradientRule)(Selecting())
