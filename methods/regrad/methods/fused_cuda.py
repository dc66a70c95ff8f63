"""The Triton kernels: they select, then multiply only the kept channels or positions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from regrad.core.ops import ConvOp, Gradients, Needs
from regrad.core.registry import Registry
from regrad.errors import Unsupported
from regrad.kernels import cuda
from regrad.methods.base import OWN_CODE, Call, Job
from regrad.methods.fused import Fused
from regrad.methods.own_backward import gradients_by_pick
from regrad.rules import Sample, TopK
from regrad.rules.base import Pick, Selection


@dataclass(frozen=True, eq=False)
class _Kept:
    backward: Callable[..., list[Tensor]]  # a backward op, with the selection filled in
    mask: Callable[[], Tensor]  # only an observer asks for it


# What is kept for dL/dx and dL/dW. By exact type: a subclass may have changed the mathematics.
SELECTIONS: Registry[Callable[[Any, Tensor], list[_Kept]]] = Registry()


def _ops() -> ModuleType:
    from regrad.kernels.cuda import ops  # imports Triton

    return ops


def _entries(sparse: Tensor) -> _Kept:
    return _Kept(partial(_ops().channel_backward, sparse, None, sparse.shape[1]), sparse.bool)


@SELECTIONS.register(TopK)
def _top_k(rule: TopK, grad: Tensor) -> list[_Kept]:
    k = rule.count(rule.candidates(grad.shape))
    if rule.scope != "channel":
        return [_entries(_ops().top_entries(grad, k, rule.scope == "map"))] * 2
    order = _ops().top_channels(grad, k)

    def mask() -> Tensor:
        return (order.argsort() < k).view(1, -1, *[1] * (grad.dim() - 2))

    return [_Kept(partial(_ops().channel_backward, grad, order, k), mask)] * 2


@SELECTIONS.register(Sample)
def _sample(rule: Sample, grad: Tensor) -> list[_Kept]:
    draw = rule.draw(grad)

    def sample(keep: float | None, variance: float | None) -> _Kept:
        if rule.scope == "element":
            return _entries(_ops().sample_entries(grad, *draw, keep, variance))
        positions, count, chances = _ops().sample_positions(grad, *draw, keep, variance)
        backward = partial(_ops().position_backward, grad, positions, count, chances)
        return _Kept(backward, chances.view(len(grad), 1, *grad.shape[2:]).bool)

    found = {budget: sample(*budget) for budget in set(rule.budgets)}
    return [found[budget] for budget in rule.budgets]


class FusedCuda(Fused):
    kernel = "fused_cuda"

    def refusal(self, job: Job) -> str | None:
        if type(job.gradient_rule) not in SELECTIONS.by_type:
            return "the kernels select from dL/dy, and only by TopK or Sample"
        if not job.stock:
            return OWN_CODE
        if not (job.is_linear or isinstance(job.layer, nn.Conv2d)):
            return f"the kernels take Linear and Conv2d, not {type(job.layer).__name__}"
        if getattr(job.layer, "groups", 1) != 1:
            return "the kernels take no grouped or depthwise convolution"
        return cuda.refusal(job.device, job.dtype)

    def by_kernel(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        try:
            kept = SELECTIONS.by_type[type(call.rule)](call.rule, grad)
            if call.observer:
                picks = {each: Pick(each.mask()) for each in set(kept)}
                call.observer(Selection(*(picks[each] for each in kept)))
            return gradients_by_pick(call, grad, needs, kept, partial(_from_kept, call))
        except ValueError as error:  # the kernels know tensors, but no layer's name
            raise Unsupported(f"layer {call.name!r}: {error}. Use method='function'") from error


def _from_kept(call: Call, kept: _Kept, needs: Needs) -> Gradients:
    if not any(needs):
        return Gradients(None, None, None)
    op = call.op
    window = (op.stride, op.padding, op.dilation) if isinstance(op, ConvOp) else ((), (), ())
    found = iter(kept.backward(call.input, call.weight, *window, list(needs)))
    return Gradients(*(next(found) if needed else None for needed in needs))
