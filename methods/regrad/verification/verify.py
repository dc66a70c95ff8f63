"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regrad.handle import apply
from regrad.layers import Layers, select_layers
from regrad.rules.base import Rule
from regrad.verification.distance import alternate_signs, distance, weight_gradient
from regrad.verification.recording import (
    call_on_copies,
    detached,
    independent_copy,
    record_calls,
    same_randomness,
    tensors_in,
)
from regrad.verification.replay import check_call
from regrad.verification.report import LayerCheck, Report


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
        for name, layer in chosen.items():
            if not calls[name]:
                bypassed.append(name)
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
