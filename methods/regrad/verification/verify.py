"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regrad.runtime.attachment import Attachment
from regrad.core.copies import call_on_copies, detached, independent_copy, same_randomness
from regrad.runtime.handle import Handle, apply, layers_for
from regrad.core.layers import Layers, select_layers
from regrad.core.containers import tensors_in
from regrad.rules import CompressSaved, Stop, StraightThrough
from regrad.rules.base import EditRule, GradientRule, Rule, SubstituteRule, WeightRule
from regrad.runtime.unreached import used_without_call
from regrad.compression.check import check_compression
from regrad.verification.distance import Step, alternate_signs, distance, whole_cosine
from regrad.verification.edits import check_edit
from regrad.verification.recording import LayerCall, record_calls
from regrad.verification.replay import Verdict
from regrad.verification.report import Finding, LayerCheck, Report
from regrad.verification.selections import check_selection
from regrad.verification.substitutes import check_stop, check_straight_through

# Does the method compute the rule, in one call of one layer? Each kind has its own reference.
_CHECKS: dict[type[Rule], Callable[[Handle, nn.Module, LayerCall], Verdict]] = {
    GradientRule: check_selection,
    WeightRule: check_selection,
    EditRule: check_edit,
    StraightThrough: check_straight_through,
    Stop: check_stop,
}
_MISSED = "the model uses its weight without the rule"


@torch.inference_mode(False)
@torch.enable_grad()
def verify(
    model: nn.Module,
    rule: Rule,
    x: Any,
    layers: Layers = None,
    method: str | Mapping[str, str] = "auto",
    loss: Callable[[Any], Tensor] | None = None,
) -> Report:
    """Check `rule` on `model(x)` layer by layer against float64 dense autograd.

    `x` is one input or a tuple of them. `loss` turns the output into a scalar; by default it is
    a fixed random projection. The model, its other rules and the random state are left alone.
    """
    names = list(layers_for(rule, model, layers))
    inputs: Any = (x if isinstance(x, tuple) else (x,), {})

    def step(copy: nn.Module, on_output: Callable[[Tensor], Tensor] = lambda t: t) -> Step:
        copy.zero_grad()
        with same_randomness():
            output = call_on_copies(copy, detached(inputs))
            outputs = [tensor.detach().clone() for tensor in tensors_in(output)]
            value = (loss or _projection)(tree_map_only(Tensor, on_output, output))
            if not value.requires_grad:
                raise ValueError("nothing needs a gradient: unfreeze a weight, or require one of x")
            value.backward()
        return Step.of(copy, names, outputs)

    ruled = independent_copy(model)
    with apply(ruled, rule, names, method) as handle:
        handle._placement.end_graph_check()  # the report says what it would raise
        dense = step(independent_copy(model))
        alternating = step(independent_copy(model), alternate_signs)
        if isinstance(rule, CompressSaved):
            ours, found, bypassed = check_compression(handle, partial(step, ruled), dense)
        else:
            ours, found, bypassed = _check_calls(handle, partial(step, ruled))
            missed = _used_without_rule(model, bypassed, inputs)
            found |= dict.fromkeys(missed, Finding("-", math.inf, _MISSED))
            bypassed = [name for name in bypassed if name not in missed]
    steps = ours, dense, alternating
    checks = [
        LayerCheck(
            name, **finding._asdict(), **distance(*(s.by_layer[name] for s in steps))._asdict()
        )
        for name, finding in found.items()
    ]
    return Report(checks, bypassed, whole_cosine(ours, dense))


def _check_calls(
    handle: Handle, step: Callable[[], Step]
) -> tuple[Step, dict[str, Finding], list[str]]:
    """The step with the rule, what was found in each layer, and the layers never called."""
    with record_calls(handle) as calls:
        ours = step()
    handle.pause()  # each layer is replayed on its own, also one that lies inside another
    check_call = next(check for kind, check in _CHECKS.items() if isinstance(handle.rule, kind))
    found, bypassed = {}, [name for name in calls if not calls[name]]
    for name, attachment in handle._attachments.items():
        if isinstance(handle.rule, SubstituteRule):  # it may itself be why no gradient came
            for call in calls[name]:
                call.invent_grad()
        attachment.layer._forward_hooks.clear()  # the recorded dL/dy is from before them
        if reached := [call for call in calls.pop(name) if call.grad is not None]:
            for call in reached:  # a parent's use of the weight is replayed as a layer of its own
                Attachment.of(call.layer).set(handle, attachment.requests[handle])
            results = [check_call(handle, call.layer, call) for call in reached]
            errors, problems, torch_errors = zip(*results, strict=True)
            problem = next(filter(None, problems), "")
            found[name] = Finding(reached[-1].method, max(errors), problem, max(torch_errors))
    return ours, found, bypassed


def _used_without_rule(model: nn.Module, idle: list[str], inputs: Any) -> list[str]:
    """Of the layers that the rule never met, those that the output depends on, even if frozen."""
    if not idle:
        return []
    layers = select_layers(model := independent_copy(model), idle)
    for parameter in (p for layer in layers.values() for p in layer.parameters()):
        parameter.requires_grad_(parameter.is_floating_point())
    with same_randomness():
        return used_without_call(model, layers, call_on_copies(model, detached(inputs)))


def _projection(output: Any) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    terms = [
        (tensor * torch.randn(tensor.shape, generator=generator).to(tensor)).sum()
        for tensor in tensors_in(output)
        if tensor.is_floating_point()
    ]
    if not terms:
        raise TypeError(f"no tensor found in the model's {type(output).__name__}; pass loss=")
    return sum(terms[1:], terms[0])
