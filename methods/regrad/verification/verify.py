"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from regrad.attachment import Attachment
from regrad.handle import Handle, apply
from regrad.layers import Layers, select_layers
from regrad.methods.hooks import as_batch
from regrad.rules.base import GradientRule, Rule
from regrad.verification.recording import (
    LayerCall,
    call_on_copies,
    detached,
    independent_copy,
    record_calls,
    tensors_in,
)
from regrad.verification.reference import Reference, wanted_tensors
from regrad.verification.report import LayerCheck, Report
from regrad.verification.tolerance import relative_error, tolerance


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
    inputs = (x if isinstance(x, tuple) else (x,), {})  # type: ignore[var-annotated]
    dense, ruled = independent_copy(model), independent_copy(model)
    chosen = {name: ruled.get_submodule(name) for name in names}

    def step(copy: nn.Module) -> None:
        copy.zero_grad()
        with _same_randomness():
            value = (loss or _projection)(call_on_copies(copy, detached(inputs)))
            if not value.requires_grad:
                raise ValueError(
                    "nothing needs a gradient: unfreeze a weight or x.requires_grad_()"
                )
            value.backward()

    with torch.enable_grad(), apply(ruled, rule, names, method) as handle:
        step(dense)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the rule does not reach")  # the report says so
            calls = record_calls(chosen, lambda: step(ruled))
        checks, bypassed = [], []
        for name, layer in chosen.items():
            if reached := [call for call in calls.pop(name) if call.grad is not None]:
                error, problem = max(_check_call(handle, layer, call) for call in reached)
                distance = _distance(layer, dense.get_submodule(name))
                checks.append(LayerCheck(name, handle.methods[name], error, problem, *distance))
            elif any(parameter.grad is not None for parameter in layer.parameters()):
                bypassed.append(name)
    return Report(checks, bypassed)


def _check_call(handle: Handle, layer: nn.Module, call: LayerCall) -> tuple[float, str]:
    """Run the layer alone on what it got in the model. The largest error, and any problem."""
    assert call.grad is not None and call.dtype is not None
    rule, grad = handle.rule, call.grad
    layer._forward_hooks.clear()  # the recorded dL/dy belongs to the output before them
    before = independent_copy(layer)
    found, selections, weight_masks = _run_method(handle, layer, call)

    kept = None
    if isinstance(rule, GradientRule) and grad.numel():
        batch = as_batch(layer, grad)
        kept = selections[0] if selections else rule.select(batch)
        if not rule.allows(batch, kept):
            return float("inf"), "the selection is not the one that the rule makes"

    reference = Reference(before, call.inputs, grad, rule, kept, weight_masks)
    with _same_randomness():
        wanted = reference.gradients()
    magnitudes = cache(lambda: reference.gradients(torch.abs))
    limit = tolerance(call.dtype, grad.device)
    error, worst = max(
        (relative_error(found[name], wanted[name], limit, lambda n=name: magnitudes()[n]), name)  # type: ignore[misc]
        for name in wanted
    )
    if error <= limit:
        return error, ""
    gradient = found[worst]
    if gradient is None or not gradient.isfinite().all():
        return (
            error,
            f"the gradient of {worst} is {'missing' if gradient is None else 'not finite'}",
        )
    return error, f"the gradient of {worst} is off by {error:.1e} (the limit is {limit:.0e})"


def _run_method(
    handle: Handle, layer: nn.Module, call: LayerCall
) -> tuple[dict[str, Tensor | None], list[Tensor], list[Tensor | None]]:
    """The method's gradients, with the selections and the weight masks that it used."""
    attachment = Attachment.of(layer)
    request = attachment.requests[handle]
    selections: list[Tensor] = []
    weight_masks: list[Tensor | None] = []

    def watched_mask(weight: Tensor) -> Tensor | None:
        assert request.weight_mask
        with _same_randomness():  # the reference draws no mask, and must meet the same dropout
            weight_masks.append(request.weight_mask(weight))
        return weight_masks[-1]

    attachment.observer = selections.append
    attachment.set(handle, replace(request, weight_mask=request.weight_mask and watched_mask))
    inputs = detached(call.inputs)
    wanted = wanted_tensors(layer, inputs)
    with _same_randomness():
        output = call_on_copies(layer, inputs)
        found = torch.autograd.grad(output, list(wanted.values()), call.grad, allow_unused=True)
    attachment.observer = None
    attachment.set(handle, request)
    return dict(zip(wanted, found, strict=True)), selections, weight_masks


def _distance(layer: nn.Module, twin: nn.Module) -> tuple[float | None, float | None]:
    """Cosine and relative error of the layer's weight gradient to its dense twin's."""
    pairs = [
        (ours.grad.flatten(), dense.grad.flatten())
        for (name, ours), dense in zip(layer.named_parameters(), twin.parameters(), strict=True)
        if name != "bias" and ours.grad is not None and dense.grad is not None
    ]
    if not pairs:
        return None, None
    ours, dense = (torch.cat(side).double() for side in zip(*pairs, strict=True))
    if not (dense.norm() > 0 and ours.isfinite().all() and dense.isfinite().all()):
        return None, None
    cosine = float(ours @ dense / (ours.norm() * dense.norm())) if ours.any() else 0.0
    return cosine, float((ours - dense).norm() / dense.norm())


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


def _same_randomness() -> Any:
    """A block after which the random state is as before, so the next draws the same numbers."""
    return torch.random.fork_rng(
        range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    )
