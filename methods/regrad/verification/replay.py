"""Run one call of one layer again on its own, and compare it with a reference."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrad.core.containers import tensors_in
from regrad.core.copies import call_on_copies, detached, independent_copy, same_randomness
from regrad.core.layers import is_stock
from regrad.core.randomness import drawing_aside
from regrad.methods.base import Observer
from regrad.runtime.attachment import Attachment
from regrad.runtime.handle import Handle
from regrad.runtime.kind import Request
from regrad.verification.operands import Operands, has_odd_strides
from regrad.verification.recording import LayerCall, main_output
from regrad.verification.tolerance import judge, tolerance

OUTPUT = "the output"
_GRADIENT = "the gradient of "

Results = dict[str, Tensor | None]


class Verdict(NamedTuple):
    error: float  # the largest of any result
    problem: str = ""
    torch_error: float = 0.0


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
    draw: int | None = None,
    **changes: Any,
) -> Results:
    """The output and the gradients under the handle's request, with `changes` made to it.

    With a `draw`, the backward pass has the random numbers that belong to it.
    """
    request = replace(Attachment.of(layer).requests[handle], **changes)
    return replay_under({handle: request}, layer, call, observer, draw)


def activate(requests: Mapping[Handle, Request], call: LayerCall, layer: nn.Module) -> None:
    """By the method that the layer had in the model, whatever `auto` would make of these inputs."""
    for handle, request in requests.items():
        Attachment.of(layer).set(handle, replace(request, method=call.method, paused=False))


def replay_under(
    requests: Mapping[Handle, Request],
    layer: nn.Module,
    call: LayerCall,
    observer: Observer | None = None,
    draw: int | None = None,
) -> Results:
    attachment = Attachment.of(layer)
    before = {handle: attachment.requests[handle] for handle in requests}
    activate(requests, call, layer)
    attachment.runner.observer = observer
    try:
        inputs = detached(call.inputs)
        wanted = wanted_tensors(layer, inputs)
        output = main_output(call_on_copies(layer, inputs))
        assert output is not None
        with nullcontext() if draw is None else drawing_aside(output.device, draw):
            return results_of(output, wanted, call.grad)
    finally:
        attachment.runner.observer = None
        for handle, request in before.items():
            attachment.set(handle, request)


def compare(
    layer: nn.Module, call: LayerCall, found: Results, reference: Callable[[Operands], Results]
) -> Verdict:
    assert call.grad is not None and call.dtype is not None

    @cache
    def results(of: Operands) -> Results:
        with same_randomness(), of.ops():
            return reference(of)

    wanted = results(Operands.EXACT)

    def stock(name: str) -> Tensor | None:
        return results(Operands.STOCK).get(name)

    def terms(name: str) -> Tensor | None:
        if is_stock(layer):
            return results(Operands.MAGNITUDES)[name]
        # Other modules are not linear, so their largest gradient stands in for the sum of terms.
        gradients = [g for key, g in wanted.items() if _GRADIENT in key and g is not None]
        return max(gradients, key=lambda gradient: float(gradient.norm()), default=None)

    limit = tolerance(call.dtype, call.grad.device)
    outcomes = {
        name: judge(result, wanted.get(name), limit, partial(terms, name), partial(stock, name))
        for name, result in found.items()
    }
    worst = max(outcomes, key=lambda name: (not outcomes[name].passed, outcomes[name].error, name))
    passed, error, _ = outcomes[worst]
    if passed:
        torch_error = max(each.torch_error for each in outcomes.values())
        return Verdict(error, _stride_problem(layer, call, found[OUTPUT]), torch_error)
    if (result := found[worst]) is None:
        return Verdict(error, f"{worst} is missing")
    if wanted.get(worst) is None:
        return Verdict(error, f"{worst} should be None")
    if not result.isfinite().all():
        return Verdict(error, f"{worst} is not finite")
    return Verdict(error, f"{worst} is off by {error:.1e} (the limit is {limit:.0e})")


def _stride_problem(layer: nn.Module, call: LayerCall, output: Tensor | None) -> str:
    """Right values are not enough: the next op may be a batch norm, which trusts every stride."""
    if output is None or not has_odd_strides(output):
        return ""
    with same_randomness():
        own = main_output(call_on_copies(independent_copy(layer), detached(call.inputs)))
    if own is None or has_odd_strides(own):
        return ""
    return f"the output has strides {output.stride()}, not {own.stride()}; batch norm misreads it"
