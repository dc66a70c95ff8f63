"""The C++ kernel: it selects, then computes every gradient from the kept entries alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.kernels import cpu
from regrad.methods.base import OWN_CODE, Call, Job, refuse_second_order
from regrad.methods.function import Function
from regrad.methods.own_backward import OwnBackward, gradients_by_pick
from regrad.ops import ConvOp, Gradients, Needs
from regrad.rules import Sample, TopK
from regrad.rules.base import Pick, Selection

# The kernel computes in float32, which holds the other two exactly.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NOT_BUILT = "the CPU kernel could not be built"


def _top_k(rule: TopK, grad: Tensor) -> list[cpu.Entries]:
    return [cpu.top_k(grad, rule.count(rule.candidates(grad.shape)), rule.scope)] * 2


def _sample(rule: Sample, grad: Tensor) -> list[cpu.Entries]:
    draw, positions = rule.draw(grad), rule.scope == "position"
    found = {budget: cpu.sample(grad, *draw, *budget, positions) for budget in set(rule.budgets)}
    return [found[budget] for budget in rule.budgets]


# The entries for dL/dx and dL/dW. By exact type: a subclass may have changed the mathematics.
_SELECTIONS: dict[type, Callable[[Any, Tensor], list[cpu.Entries]]] = {
    TopK: _top_k,
    Sample: _sample,
}


class FusedSelect(OwnBackward):
    """The kernel's selection ahead of the stock backward pass, for any kind of convolution."""

    def refusal(self, job: Job) -> str | None:
        if refusal := self._refusal_of_layer(job):
            return refusal
        kernel = cpu.library()
        return f"{NOT_BUILT}: {kernel}" if isinstance(kernel, cpu.BuildError) else None

    def _refusal_of_layer(self, job: Job) -> str | None:
        if type(job.gradient_rule) not in _SELECTIONS:
            return "the kernel selects entries of dL/dy, and only by TopK or Sample"
        if not job.stock:
            return OWN_CODE
        if job.device.type != "cpu":
            return f"the layer is on {job.device}, not on the CPU"
        if job.dtype not in _DTYPES:
            return f"the kernel computes in float32, which cannot hold {job.dtype}"
        return None

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        if torch.is_grad_enabled() and not call.by_name:  # create_graph shows only now
            return Function().backward(call, grad, needs)
        refuse_second_order(call.name, "the CPU kernel")
        entries = _SELECTIONS[type(call.rule)](call.rule, grad.float())
        if call.observer:
            picks = {each: Pick(each.to_dense() != 0) for each in set(entries)}
            call.observer(Selection(*(picks[each] for each in entries)))
        return gradients_by_pick(call, grad, needs, entries, partial(self._from_entries, call))

    def _from_entries(self, call: Call, entries: cpu.Entries, needs: Needs) -> Gradients:
        sparse = entries.to_dense().to(call.weight.dtype)
        return call.op.backward(sparse, call.input, call.weight, needs)


class FusedCpu(FusedSelect):
    def _refusal_of_layer(self, job: Job) -> str | None:
        if refusal := super()._refusal_of_layer(job):
            return refusal
        if not isinstance(job.layer, nn.Linear | nn.Conv2d):
            return f"the kernel takes Linear and Conv2d, not {type(job.layer).__name__}"
        return None

    def _from_entries(self, call: Call, entries: cpu.Entries, needs: Needs) -> Gradients:
        op = call.op
        window = (
            cpu.Window(op.stride, op.padding, op.dilation, op.groups)
            if isinstance(op, ConvOp)
            else None
        )
        # Autograd casts each gradient back to its tensor's dtype.
        return Gradients(
            *cpu.sparse_backward(entries, call.input.float(), call.weight.float(), window, needs)
        )
