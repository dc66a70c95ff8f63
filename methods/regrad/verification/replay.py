"""Run one call of one layer again on its own, and compare it with a reference."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrad.attachment import Attachment
from regrad.copies import call_on_copies, detached, same_randomness
from regrad.handle import Handle
from regrad.layers import is_stock
from regrad.methods.base import Observer
from regrad.nested import tensors_in
from regrad.verification.recording import LayerCall, main_output
from regrad.verification.tolerance import relative_error, tolerance

OUTPUT = "the output"
_GRADIENT = "the gradient of "

Results = dict[str, Tensor | None]
# Maps each float64 operand: torch.clone for the results, torch.abs for their sums of magnitudes.
Operands = Callable[[Tensor], Tensor]


class Verdict(NamedTuple):
    error: float  # the largest of any result
    problem: str = ""


def need_input_gradients(call: LayerCall) -> None:
    """For a rule that shows in dL/dx, which a first layer never computes."""
    for tensor in tensors_in(call.inputs):
        tensor.requires_grad_(tensor.is_floating_point())


def wanted_tensors(layer: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """The inputs and parameters that need a gradient, under the names that reports use."""
    arguments = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    named = {f"input {i}" if i else "input": tensor for i, tensor in enumerate(arguments)}
    named |= {name: p for name, p in layer.named_parameters() if p.requires_grad}
    return {_GRADIENT + name: tensor for name, tensor in named.items()}


def results_of(output: Tensor, wanted: dict[str, Tensor], grad: Tensor | None) -> Results:
    found: Results = {OUTPUT: output.detach(), **dict.fromkeys(wanted)}
    if output.requires_grad and wanted:
        gradients = torch.autograd.grad(
            output, list(wanted.values()), grad, retain_graph=True, allow_unused=True
        )
        found |= zip(wanted, gradients, strict=True)
    return found


def replay(
    handle: Handle,
    layer: nn.Module,
    call: LayerCall,
    observer: Observer | None = None,
    **changes: Any,
) -> Results:
    """The output and the gradients under the handle's request, with `changes` made to it."""
    attachment = Attachment.of(layer)
    request = attachment.requests[handle]
    # The method that the layer had in the model, whatever `auto` would make of these inputs.
    attachment.set(handle, replace(request, method=call.method, paused=False, **changes))
    attachment.observer = observer
    inputs = detached(call.inputs)
    wanted = wanted_tensors(layer, inputs)
    output = main_output(call_on_copies(layer, inputs))
    assert output is not None
    found = results_of(output, wanted, call.grad)
    attachment.observer = None
    attachment.set(handle, request)
    return found


def compare(
    layer: nn.Module, call: LayerCall, found: Results, reference: Callable[[Operands], Results]
) -> Verdict:
    assert call.grad is not None and call.dtype is not None
    results = same_randomness()(reference)
    wanted, magnitudes = results(torch.clone), cache(partial(results, torch.abs))

    def terms(name: str) -> Tensor | None:
        if is_stock(layer):
            return magnitudes()[name]
        # Other modules are not linear, so their largest gradient stands in for the sum of terms.
        gradients = [g for key, g in wanted.items() if _GRADIENT in key and g is not None]
        return max(gradients, key=lambda gradient: float(gradient.norm()), default=None)

    limit = tolerance(call.dtype, call.grad.device)
    error, worst = max(
        (relative_error(found[name], wanted.get(name), limit, partial(terms, name)), name)
        for name in found
    )
    if error <= limit:
        return Verdict(error)
    if (result := found[worst]) is None:
        return Verdict(error, f"{worst} is missing")
    if wanted.get(worst) is None:
        return Verdict(error, f"{worst} should be None")
    if not result.isfinite().all():
        return Verdict(error, f"{worst} is not finite")
    return Verdict(error, f"{worst} is off by {error:.1e} (the limit is {limit:.0e})")
