"""Does the method compute the rule? One call of one layer, run again on its own."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrad.attachment import Attachment
from regrad.handle import Handle
from regrad.layers import as_batch, is_stock
from regrad.rules.base import GradientRule, Selection, WeightRule
from regrad.verification import bias
from regrad.verification.recording import (
    LayerCall,
    call_on_copies,
    detached,
    independent_copy,
    same_randomness,
    tensors_in,
)
from regrad.verification.reference import OUTPUT, Reference, wanted_tensors
from regrad.verification.tolerance import relative_error, tolerance

_BIAS_TEST_ENTRIES = 2**17  # of dL/dy; each draw of the test runs the layer on this many


class _Outcome(NamedTuple):
    results: dict[str, Tensor | None]
    selections: list[Selection]
    weight_masks: list[Tensor | None]


def check_call(handle: Handle, layer: nn.Module, call: LayerCall) -> tuple[float, str]:
    """The largest error of any gradient, and what is wrong, if anything."""
    assert call.grad is not None and call.dtype is not None
    rule, grad = handle.rule, call.grad
    layer._forward_hooks.clear()  # the recorded dL/dy belongs to the output before them
    if isinstance(rule, WeightRule):  # it shows in dL/dx alone, which a first layer never computes
        for tensor in tensors_in(call.inputs):
            tensor.requires_grad_(tensor.is_floating_point())
    before = independent_copy(layer)
    with same_randomness():
        found, selections, weight_masks = _run_method(handle, layer, call)

    selection = None
    if isinstance(rule, GradientRule) and grad.numel():
        batch = as_batch(layer, grad)
        with same_randomness():
            selection = selections[0] if selections else rule.select(batch)
        if not rule.allows(batch, selection):
            return math.inf, "the selection is not one that the rule makes"

    reference = Reference(before, call.inputs, grad, rule, selection, weight_masks)
    results = same_randomness()(reference.results)
    wanted, magnitudes = results(), cache(partial(results, torch.abs))

    def terms(name: str) -> Tensor | None:
        if is_stock(layer):
            return magnitudes()[name]
        # Other modules are not linear, so their largest gradient stands in for the sum of terms.
        gradients = [g for key, g in wanted.items() if key != OUTPUT and g is not None]
        return max(gradients, key=lambda gradient: float(gradient.norm()), default=None)

    limit = tolerance(call.dtype, grad.device)
    error, worst = max(
        (relative_error(found[name], wanted[name], limit, partial(terms, name)), name)
        for name in wanted
    )
    if error > limit:
        if (gradient := found[worst]) is None:
            return error, f"{worst} is missing"
        if not gradient.isfinite().all():
            return error, f"{worst} is not finite"
        return error, f"{worst} is off by {error:.1e} (the limit is {limit:.0e})"
    if selections and (score := _bias_score(handle, layer, call)) > bias.LIMIT:
        return error, f"the sample is biased, by {score:.0f} standard errors"
    return error, ""


def _bias_score(handle: Handle, layer: nn.Module, call: LayerCall) -> float:
    assert call.grad is not None and isinstance(handle.rule, GradientRule)
    grad, (args, kwargs) = call.grad, call.inputs
    if is_stock(layer) and len(args) == 1 and grad.dim() >= layer.weight.dim():  # type: ignore[operator]
        examples = max(1, _BIAS_TEST_ENTRIES // grad[0].numel())
        grad = grad[:examples]
        call = replace(call, inputs=((args[0][:examples], *args[1:]), kwargs), grad=grad)
    batch = as_batch(layer, grad)
    probabilities = handle.rule.probabilities(batch)
    if probabilities is None:
        return 0.0
    with same_randomness():
        return bias.bias_score(
            batch, probabilities, lambda: _run_method(handle, layer, call).selections[0]
        )


def _run_method(handle: Handle, layer: nn.Module, call: LayerCall) -> _Outcome:
    attachment = Attachment.of(layer)
    request = attachment.requests[handle]
    selections: list[Selection] = []
    weight_masks: list[Tensor | None] = []

    def watched_mask(weight: Tensor) -> Tensor | None:
        assert request.weight_mask
        with same_randomness():  # the reference draws no mask, and must meet the same dropout
            weight_masks.append(request.weight_mask(weight))
        return weight_masks[-1]

    # The method that the layer had in the model, whatever `auto` would make of these inputs.
    watched = replace(
        request, weight_mask=request.weight_mask and watched_mask, method=call.method, paused=False
    )
    attachment.set(handle, watched)
    attachment.observer = selections.append
    inputs = detached(call.inputs)
    wanted = wanted_tensors(layer, inputs)
    output = call_on_copies(layer, inputs)
    found = torch.autograd.grad(output, list(wanted.values()), call.grad, allow_unused=True)
    attachment.observer = None
    attachment.set(handle, request)
    gradients = dict(zip(wanted, found, strict=True))
    return _Outcome({OUTPUT: output.detach(), **gradients}, selections, weight_masks)
