"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regrad.handle import Handle, apply
from regrad.invocation import tensors_in
from regrad.layers import Layers, select_layers
from regrad.rules import Stop, StraightThrough
from regrad.rules.base import EditRule, GradientRule, Rule, SubstituteRule, WeightRule
from regrad.verification.distance import alternate_signs, distance, weight_gradient
from regrad.verification.edits import check_edit
from regrad.verification.recording import (
    LayerCall,
    call_on_copies,
    detached,
    independent_copy,
    record_calls,
    same_randomness,
)
from regrad.verification.replay import Verdict
from regrad.verification.report import LayerCheck, Report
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
    names = list(select_layers(model, layers))
    inputs: Any = (x if isinstance(x, tuple) else (x,), {})

    def step(
        copy: nn.Module, on_output: Callable[[Tensor], Tensor] = lambda t: t
    ) -> dict[str, Any]:
        copy.zero_grad()
        with same_randomness():
            output = tree_map_only(Tensor, on_output, call_on_copies(copy, detached(inputs)))
            value = (loss or _projection)(output)
            if not value.requires_grad:
                raise ValueError("nothing needs a gradient: unfreeze a weight, or require one of x")
            value.backward()
        return {name: weight_gradient(copy.get_submodule(name)) for name in names}

    ruled = independent_copy(model)
    chosen = {name: ruled.get_submodule(name) for name in names}
    checks, bypassed = [], []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the rule does not reach")  # the report says so
        handle = apply(ruled, rule, names, method)
        with record_calls(chosen, handle) as calls:
            ours = step(ruled)
    with handle:
        dense = step(independent_copy(model))
        alternating = step(independent_copy(model), alternate_signs)
        handle.pause()  # each layer is replayed on its own, also one that lies inside another
        check_call = next(check for kind, check in _CHECKS.items() if isinstance(rule, kind))
        for name, layer in chosen.items():
            if not calls[name]:
                bypassed.append(name)
            if isinstance(rule, SubstituteRule):  # it may itself be why no gradient came
                for call in calls[name]:
                    call.invent_grad()
            layer._forward_hooks.clear()  # the recorded dL/dy belongs to the output before them
            if reached := [call for call in calls.pop(name) if call.grad is not None]:
                results = [check_call(handle, layer, call) for call in reached]
                error = max(error for error, _ in results)
                problem = next((problem for _, problem in results if problem), "")
                far = distance(ours[name], dense[name], alternating[name])
                checks.append(LayerCheck(name, reached[-1].method, error, problem, *far))
    return Report(checks, bypassed)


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
