"""The C++ kernel: it selects, then computes every gradient from the kept entries alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.ops import ConvOp, Gradients, Needs
from regrad.core.registry import Registry
from regrad.kernels import cpu
from regrad.methods.base import OWN_CODE, Call, Job
from regrad.methods.fused import Fused
from regrad.methods.own_backward import gradients_by_pick
from regrad.rules import Sample, TopK
from regrad.rules.base import Pick, Selection

# The kernel computes in float32, which holds the other two exactly.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NOT_BUILT = "the CPU kernel could not be built"


# How to select for dL/dx and dL/dW. By exact type: a subclass may have changed the mathematics.
SELECTORS: Registry[Callable[[Any, Tensor], list[cpu.SelectionArgs]]] = Registry()


@SELECTORS.register(TopK)
def _top_k(rule: TopK, grad: Tensor) -> list[cpu.SelectionArgs]:
    return [cpu.SelectionArgs(rule.scope, rule.count(rule.candidates(grad.shape)))] * 2


@SELECTORS.register(Sample)
def _sample(rule: Sample, grad: Tensor) -> list[cpu.SelectionArgs]:
    draw = rule.draw(grad)
    for_input, for_weight = (
        cpu.SelectionArgs(rule.scope, 0, *draw, *each) for each in rule.budgets
    )
    return [for_input, for_weight if rule.separate_weight_grad else for_input]


class FusedSelect(Fused):
    """The kernel's selection ahead of the stock backward pass, for any kind of convolution."""

    kernel = "the CPU kernel"

    def refusal(self, job: Job) -> str | None:
        if refusal := self._refusal_of_layer(job):
            return refusal
        kernel = cpu.library()
        return f"{NOT_BUILT}: {kernel}" if isinstance(kernel, cpu.BuildError) else None

    def _refusal_of_layer(self, job: Job) -> str | None:
        if type(job.gradient_rule) not in SELECTORS.by_type:
            return "the kernel selects entries of dL/dy, and only by TopK or Sample"
        if not job.stock:
            return OWN_CODE
        if job.device.type != "cpu":
            return f"the layer is on {job.device}, not on the CPU"
        if job.dtype not in _DTYPES:
            return f"the kernel computes in float32, which cannot hold {job.dtype}"
        return None

    def can_be_traced(self, x: Tensor) -> bool:
        return x.is_cpu and x.dtype in _DTYPES

    def by_kernel(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        wide = grad.float()
        selectors = SELECTORS.by_type[type(call.rule)](call.rule, wide)
        if call.observer:
            picks = {id(each): Pick(cpu.select(wide, each) != 0) for each in selectors}
            call.observer(Selection(*(picks[id(each)] for each in selectors)))
        return gradients_by_pick(call, grad, needs, selectors, partial(self._selected, call, wide))

    def _selected(self, call: Call, grad: Tensor, by: cpu.SelectionArgs, needs: Needs) -> Gradients:
        sparse = cpu.select(grad, by).to(call.weight.dtype)
        return call.op.backward(sparse, call.input, call.weight, needs)


class FusedCpu(FusedSelect):
    def _refusal_of_layer(self, job: Job) -> str | None:
        if refusal := super()._refusal_of_layer(job):
            return refusal
        if not (job.is_linear or isinstance(job.layer, nn.Conv2d)):
            return f"the kernel takes Linear and Conv2d, not {type(job.layer).__name__}"
        return None

    def _selected(self, call: Call, grad: Tensor, by: cpu.SelectionArgs, needs: Needs) -> Gradients:
        op = call.op
        window = (
            cpu.ConvSettings(op.stride, op.padding, op.dilation, op.groups)
            if isinstance(op, ConvOp)
            else None
        )
        # Autograd casts each gradient back to its tensor's dtype.
        x, weight = call.input.float(), call.weight.float()
        return Gradients(*cpu.select_and_backward(grad, by, x, weight, window, needs))
