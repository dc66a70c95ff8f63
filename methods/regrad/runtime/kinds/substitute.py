"""Put a substitute rule's tensors in the place of a call's input, weight or output."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from regrad.core.attention_masks import masks_among
from regrad.core.containers import swapped, tensors_in
from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.rules.base import SubstituteRule
from regrad.runtime.invocation import Invocation
from regrad.runtime.kind import KINDS, LayerKind, Request, RuleCall


class Substituting(LayerKind):
    depth = 20
    stacks = True

    def needs_only_parameters(self, rule: SubstituteRule) -> bool:
        return rule.on == "weight"

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        rules = [request.rule for request in requests]
        if not call.stock and any(rule.on == "output" for rule in rules):
            call.invocation.copy_if_in_place(new_values=True)
        _substitute_operands(rules, call.invocation)
        return _substitute_output(rules, call.invocation, inner())


KINDS.register(SubstituteRule)(Substituting())


def _substitute_operands(rules: Sequence[SubstituteRule], call: Invocation) -> None:
    for rule in rules:
        substitute = partial(rule.substitute, call.name)
        if rule.on == "weight":
            call.replace_parameter("weight", substitute)
        elif rule.on == "input":
            call.refuse_hidden()
            # Other values in an attention mask would change what is attended to.
            spared = rule.changes_forward and masks_among(call.layer, call.args, call.kwargs)
            for tensor in _real(call, rule, call.inputs()):
                if not spared or id(tensor) not in spared:
                    call.replace_input(tensor, substitute)


def _substitute_output(rules: Sequence[SubstituteRule], call: Invocation, output: Any) -> Any:
    for rule in rules:
        if rule.on == "output":
            call.refuse_hidden(output)
            for tensor in _real(call, rule, tensors_in(output)):
                output = swapped(output, tensor, rule.substitute(call.name, tensor))
    return output


def _real(call: Invocation, rule: SubstituteRule, tensors: list[Tensor]) -> list[Tensor]:
    """Those that can have a gradient: not indices or boolean masks."""
    if not tensors:
        raise Unsupported(
            f"layer {label(call.name)!r}: {type(rule).__name__} finds no tensor in its {rule.on}. "
            "It looks inside tuples, lists and dicts only"
        )
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
