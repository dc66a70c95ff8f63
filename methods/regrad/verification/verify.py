"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.pytree import tree_map_only
from regrad.core.containers import tensors_in
from regrad.core.copies import call_on_copies, detached, independent_copy, same_randomness
from regrad.core.layers import Layers, select_layers
from regrad.rules.base import Rule
from regrad.runtime.handle import apply, layers_for
from regrad.runtime.unreached import used_without_call
from regrad.verification.checks import CHECKS
from regrad.verification.distance import Step, alternate_signs, distance, whole_cosine
from regrad.verification.report import Finding, LayerCheck, Report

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
    if (check := CHECKS.find(rule)) is None:
        raise TypeError(f"verify has no check for {type(rule).__name__}")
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
        handle._placement.end_use_check()  # the report says what it would raise
        dense = step(independent_copy(model))
        alternating = step(independent_copy(model), alternate_signs)
        ours, found, bypassed = check(handle, partial(step, ruled), dense)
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
