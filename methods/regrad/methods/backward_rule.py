"""The autograd Function that keeps what a `BackwardRule` saves, and hands it the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.autograd import node_name
from regrad._torch.dispatch import uncached
from regrad.core.context import Context
from regrad.core.layers import label
from regrad.core.loss_scale import LossScale, PromoteFloat16
from regrad.core.ops import Gradients, Needs, Op, without_autocast
from regrad.core.ownership import copy_if_shared, new_alias
from regrad.core.tensors import is_plain, version, with_usual_strides
from regrad.errors import BrokenRule, Unsupported
from regrad.methods.auto import OWN_METHODS
from regrad.methods.base import blank
from regrad.methods.names import METHODS
from regrad.rules import BackwardRule

OWN_METHODS.register(BackwardRule)({"function": METHODS["function"]})

_MISSING = {
    "input": "the layer keeps only what `save` returns",
    "grad_output": "`save` runs in the forward pass",
    "grad_input": "`save` runs in the forward pass",
    "call": "this call was made in a backward pass",
}


@dataclass(slots=True)
class BackwardRuleCall:
    """All that the two passes of one call share, but for its tensors."""

    rule: BackwardRule
    name: str
    module: nn.Module
    op: Op
    needs: Needs
    input_shape: torch.Size
    batch_shape: torch.Size
    call: int | None
    autocast: bool
    on_backward: Callable[[], None]

    def save(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        given = {"x": x.detach(), "ctx.weight": weight, "ctx.bias": bias}
        ctx = self._context({"input": given["x"], "weight": weight, "bias": bias})
        with torch.no_grad(), without_autocast(x), uncached():
            saved = self._unchanging(given, self.rule.save, given["x"], ctx)
            for each in _flat(saved):
                if not isinstance(each, Tensor | None):
                    raise self._broken(f"saves a {type(each).__name__}; expected tensors")
            own = [x if each is given["x"] else _compact(each, x, weight) for each in _flat(saved)]
        return _builder(saved)(own)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, saved: Any) -> Tensor:
        tensors = _flat(saved)
        function = _FromInput if tensors and tensors[0] is x else _FromSaved
        return function.apply(x, weight, bias, self, (tensors, _builder(saved)))

    def gradients(self, grad: Tensor, saved: Any, weight: Tensor, bias: Tensor | None) -> Gradients:
        self.on_backward()
        scale = LossScale.of(grad)
        true = scale.remove(grad) if scale and self.rule.needs_unscaled_grad else grad
        ctx = self._context({"grad_output": true, "weight": weight, "bias": bias})
        given = {"grad": true, "ctx.weight": weight, "ctx.bias": bias}
        given |= {f"saved tensor {index}": each for index, each in enumerate(_flat(saved))}
        with without_autocast(grad), nullcontext() if true is grad else PromoteFloat16():
            found = self._unchanging(given, self.rule.backward, true, saved, ctx)
        dtypes = grad.dtype, true.dtype, torch.float32 if self.autocast else grad.dtype
        found = self._checked(
            found, (self.batch_shape, weight.shape, grad.shape[1:2]), dtypes, grad
        )
        if scale is None:
            return found
        factor = scale.factor_back(grad, removed=true is not grad)
        return Gradients(*(g if g is None else scale.times(g, factor, grad.dtype) for g in found))

    def _context(self, tensors: Mapping[str, Tensor | None]) -> Context:
        return Context(self.name, partial(self._read, tensors))

    def _read(self, tensors: Mapping[str, Any], field: str) -> Any:
        if field == "grad_input" and "grad_output" in tensors:
            grad, weight = tensors["grad_output"], tensors["weight"]
            return self.op.backward(grad, blank(grad, self.batch_shape), weight, Needs(True)).input
        value = tensors.get(field, getattr(self, field, None))
        if value is None and field in _MISSING:
            raise Unsupported(
                f"layer {label(self.name)!r}: ctx.{field} is not known, because {_MISSING[field]}"
            )
        return value

    def _unchanging(self, given: Mapping[str, Any], run: Callable[..., Any], *args: Any) -> Any:
        """Others read these tensors too, as a skip connection does x and dL/dy."""
        before = [(key, each, version(each)) for key, each in given.items() if each is not None]
        try:
            result = run(*args)
        except RuntimeError as error:  # such as from a formula for matrices, on a convolution
            error.add_note(
                f"In {type(self.rule).__name__} on layer {label(self.name)!r}, "
                f"a {type(self.module).__name__}."
            )
            raise
        for key, tensor, was in before:
            if version(tensor) != was:
                raise self._broken(f"changes {key} in place. Work on a clone")
        return result

    def _checked(
        self, found: Any, shapes: Sequence[torch.Size], dtypes: Sequence[torch.dtype], like: Tensor
    ) -> Gradients:
        """Autograd would take a missing gradient for zeros, and sum or cast another to fit."""
        if not isinstance(found, tuple) or len(found) != len(shapes):
            raise self._broken(
                f"returns a {type(found).__name__}; expected regrad.Gradients(input, weight, bias)"
            )
        for key, each, needed, shape in zip(Needs._fields, found, self.needs, shapes, strict=True):
            if not needed:
                continue
            if not isinstance(each, Tensor):
                raise self._broken(f"gives the {key} no gradient, though ctx.needs.{key} is true")
            if each.shape != shape or each.dtype not in dtypes or each.device != like.device:
                raise self._broken(
                    f"gives the {key} a gradient of shape {tuple(each.shape)}, dtype {each.dtype}, "
                    f"device {each.device}; expected {tuple(shape)}, {like.dtype}, {like.device}"
                )
        return Gradients(*(g if need else None for g, need in zip(found, self.needs, strict=True)))

    def _broken(self, fault: str) -> BrokenRule:
        return BrokenRule(self.name, f"{type(self.rule).__name__} {fault}")


class _FromSaved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: BackwardRuleCall, saved: Any
    ) -> Tensor:
        tensors, ctx.build = saved
        ctx.call, ctx.in_graph = call, all(each is x or each is None for each in tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, weight, bias)
        # Autograd forbids in-place ops on a view that a Function made; some back ends return one.
        return call.op.forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        if torch.is_grad_enabled() and not ctx.in_graph:
            raise Unsupported(
                f"layer {label(ctx.call.name)!r}: what {type(ctx.call.rule).__name__} saves cannot "
                "be differentiated, as create_graph=True asks. Save x itself"
            )
        *tensors, weight, bias = ctx.saved_tensors
        found = [*map(new_alias, ctx.call.gradients(grad, ctx.build(tensors), weight, bias))]
        dx, dw, db = map(copy_if_shared, found)
        return dx if dx is None else with_usual_strides(dx), dw, db, None, None


class _FromInput(_FromSaved):
    """The same under another name, which tells `CompressSaved` that x is saved first."""


INPUT_NODE_NAME = node_name(_FromInput)
NODE_NAMES = node_name(_FromSaved), INPUT_NODE_NAME


def _flat(saved: Any) -> Sequence[Any]:
    return saved if isinstance(saved, tuple | list) else (saved,)


def _builder(saved: Any) -> Callable[[Sequence[Any]], Any]:
    """The way back from `_flat`."""
    if isinstance(saved, tuple | list):
        return getattr(type(saved), "_make", tuple)
    return lambda tensors: tensors[0]


def _compact(tensor: Tensor | None, x: Tensor, weight: Tensor) -> Tensor | None:
    """A slice would keep all of its storage alive. A view of the weight or of all x is no loss."""
    if tensor is None:
        return None
    if is_plain(tensor) and (storage := tensor.untyped_storage()).nbytes() > tensor.nbytes:
        free = [weight, x] if tensor.nbytes >= x.nbytes else [weight]
        if not any(is_plain(each) and each.untyped_storage() is storage for each in free):
            return tensor.clone()
    return tensor.detach()
