"""The C++ kernel: it selects, then computes every gradient from the kept entries alone."""

import torch
from torch import Tensor, nn

from regrad.kernels import cpu
from regrad.methods.base import OWN_CODE, Call, Job, refuse_second_order
from regrad.methods.own_backward import OwnBackward
from regrad.ops import ConvOp, Gradients, Needs, sum_by_channel
from regrad.rules import TopK

# The kernel computes in float32, which holds the other two exactly.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NOT_BUILT = "the CPU kernel could not be built"


class FusedSelect(OwnBackward):
    """The kernel's selection ahead of the stock backward pass, for any kind of convolution."""

    def refusal(self, job: Job) -> str | None:
        if refusal := self._refusal_of_layer(job):
            return refusal
        kernel = cpu.library()
        return f"{NOT_BUILT}: {kernel}" if isinstance(kernel, cpu.BuildError) else None

    def _refusal_of_layer(self, job: Job) -> str | None:
        if type(job.gradient_rule) is not TopK:
            return "the kernel selects entries of dL/dy, and only by TopK"
        if not job.stock:
            return OWN_CODE
        if job.device.type != "cpu":
            return f"the layer is on {job.device}, not on the CPU"
        if job.dtype not in _DTYPES:
            return f"the kernel computes in float32, which cannot hold {job.dtype}"
        return None

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        refuse_second_order(call.name, "the CPU kernel")
        rule = call.rule
        assert isinstance(rule, TopK)
        entries = cpu.top_k(grad.float(), rule.count(rule.candidates(grad.shape)), rule.scope)
        if call.observer:
            call.observer(entries.to_dense() != 0)
        exact_bias = needs.bias and rule.treats_bias_apart
        sparse_needs = needs._replace(bias=needs.bias and not exact_bias)
        found = self._from_entries(call, entries, sparse_needs)
        return found._replace(bias=sum_by_channel(grad)) if exact_bias else found

    def _from_entries(self, call: Call, entries: cpu.Entries, needs: Needs) -> Gradients:
        sparse = entries.to_dense().to(call.weight.dtype)
        return call.op.backward(sparse, call.input, call.weight, needs)


class FusedCpu(FusedSelect):
    def _refusal_of_layer(self, job: Job) -> str | None:
        if refusal := super()._refusal_of_layer(job):
            return refusal
        if not isinstance(job.layer, nn.Linear | nn.Conv2d):
            return f"the kernel takes Linear and Conv2d, not {type(job.layer).__name__}"
        if getattr(job.layer, "groups", 1) != 1:
            return "the kernel takes no grouped or depthwise convolution"
        return None

    def _from_entries(self, call: Call, entries: cpu.Entries, needs: Needs) -> Gradients:
        op = call.op
        window = cpu.Window(op.stride, op.padding, op.dilation) if isinstance(op, ConvOp) else None
        # Autograd casts each gradient back to its tensor's dtype.
        return Gradients(
            *cpu.sparse_backward(entries, call.input.float(), call.weight.float(), window, needs)
        )
