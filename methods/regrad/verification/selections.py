"""The check of rules that select from dL/dy or prune the weight: replay the method's choices."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from regrad.core.copies import independent_copy, same_randomness
from regrad.core.layers import as_batch, is_stock
from regrad.methods.base import Observer
from regrad.rules.base import GradientRule, Selection, WeightRule
from regrad.runtime.attachment import Attachment
from regrad.runtime.handle import Handle
from regrad.verification import bias
from regrad.verification.allowed import is_allowed
from regrad.verification.checks import checks_each_call
from regrad.verification.recording import LayerCall
from regrad.verification.reference import Reference
from regrad.verification.replay import Results, Verdict, compare, need_input_gradients, replay_under

_BIAS_TEST_ENTRIES = 2**17  # of dL/dy; each draw of the test runs the layer on this many


class _Selected(BaseException):
    """Ends a backward pass whose products nobody will read. It is no error, so none may wrap it."""


@checks_each_call(GradientRule, WeightRule)
def check_selection(handle: Handle, layer: nn.Module, call: LayerCall) -> Verdict:
    return check_selections([handle], layer, call)


def check_selections(handles: Sequence[Handle], layer: nn.Module, call: LayerCall) -> Verdict:
    """Of a rule of either kind, or of one of each, which the method computes together."""
    assert call.grad is not None
    rules, grad = [handle.rule for handle in handles], call.grad
    rule = next((each for each in rules if isinstance(each, GradientRule)), rules[0])
    weight_rule = next((each for each in rules if isinstance(each, WeightRule)), None)
    if weight_rule:
        need_input_gradients(call)
    before = independent_copy(layer)
    selections: list[Selection] = []
    with same_randomness():
        found, weight_mask = _run_method(handles, layer, call, selections.append)

    selection = None
    if isinstance(rule, GradientRule) and grad.numel():
        batch = as_batch(layer, grad)
        with same_randomness():
            selection = selections[0] if selections else rule.select(batch)
        if not is_allowed(rule, batch, selection):
            return Verdict(math.inf, "the selection is not one that the rule makes")

    reference = Reference(before, call.inputs, grad, rule, selection, weight_rule, weight_mask)
    verdict = compare(layer, call, found, reference.results)
    if verdict.problem or not selections:
        return verdict
    if (score := _bias_score(rule, handles, layer, call)) > bias.LIMIT:
        return verdict._replace(problem=f"the sample is biased, by {score:.0f} standard errors")
    return verdict


def _bias_score(
    rule: GradientRule, handles: Sequence[Handle], layer: nn.Module, call: LayerCall
) -> float:
    assert call.grad is not None
    grad, (args, kwargs) = call.grad, call.inputs
    if is_stock(layer) and len(args) == 1 and grad.dim() >= layer.weight.dim():  # type: ignore[operator]
        examples = max(1, _BIAS_TEST_ENTRIES // grad[0].numel())
        grad = grad[:examples]
        call = replace(call, inputs=((args[0][:examples], *args[1:]), kwargs), grad=grad)
    batch = as_batch(layer, grad)
    probabilities = rule.probabilities(batch)
    if probabilities is None:
        return 0.0
    with same_randomness():
        return bias.bias_score(batch, probabilities, lambda: _first_selection(handles, layer, call))


def _first_selection(handles: Sequence[Handle], layer: nn.Module, call: LayerCall) -> Selection:
    selections = []

    def stop(selection: Selection) -> None:
        selections.append(selection)
        raise _Selected

    with suppress(_Selected):
        _run_method(handles, layer, call, stop)
    return selections[0]


def _run_method(
    handles: Sequence[Handle], layer: nn.Module, call: LayerCall, observer: Observer
) -> tuple[Results, Tensor | None]:
    """The results, and the mask that the weight got."""
    requests = {handle: Attachment.of(layer).requests[handle] for handle in handles}
    draw = next((request.state for request in requests.values() if request.state), None)
    mask = None

    def watched(weight: Tensor) -> Tensor | None:
        nonlocal mask
        assert draw
        with same_randomness():  # the reference draws no mask, and must meet the same dropout
            mask = draw(weight)
        return mask

    requests = {key: replace(x, state=x.state and watched) for key, x in requests.items()}
    results = replay_under(requests, layer, call, observer)
    return results, mask
