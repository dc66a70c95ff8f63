"""Backward passes that read a packed tensor slice by slice, and never hold all of it.

The graph stays torch's own. Unpacking gives a node a `LazyPackedTensor`, which has no values,
and the node's one call of its backward op lands here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regrad._torch.dispatch import no_torch_function
from regrad._torch.pytree import tree_map_only
from regrad.compression.codecs import Bitmap, Blank, Derivative, Standardized
from regrad.compression.convolution import convolution_backward
from regrad.compression.layout import filling, flat, widened, working_dtype
from regrad.compression.loss import nll_loss_backward
from regrad.compression.packed import Packed
from regrad.kernels.packing import Affine, Finish

aten = torch.ops.aten


class LazyPackedTensor(Tensor):
    packed: Packed
    has_sibling: bool  # another convolution reads the same tensor
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, packed: Packed, has_sibling: bool) -> "LazyPackedTensor":
        lazy = Tensor._make_wrapper_subclass(
            cls, packed.shape, packed.strides, dtype=packed.dtype, device=packed.device
        )
        lazy.packed, lazy.has_sibling = packed, has_sibling
        return lazy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.detach.default:
            return LazyPackedTensor(args[0].packed, args[0].has_sibling)
        if (
            op in _IN_SLICES
            and isinstance(args[1], LazyPackedTensor)
            and args[0].shape[:1] in ((), args[1].shape[:1])  # a loss's gradient is one number
        ):
            run = _IN_SLICES[op]
            if args[1].has_sibling:
                run = partial(run, has_sibling=True)
            with torch.autocast(args[1].device.type, enabled=False):
                if (found := run(op, args[0], args[1].packed, *args[2:])) is not None:
                    return found
        args, kwargs = tree_map_only(
            LazyPackedTensor, lambda x: x.packed.decode(), (args, kwargs or {})
        )
        return op(*args, **kwargs)


def _masked(op: Any, grad: Tensor, mask: Packed, *bounds: float) -> Tensor | None:
    if not isinstance(mask.codec, Bitmap) or grad.shape != mask.shape:
        return None
    result = mask.empty(dtype=grad.dtype)
    same_order = grad.permute(mask.order).is_contiguous()
    for _, (bitmap,), (incoming, out) in mask.slices(grad, result):
        values = flat(incoming if same_order else out.copy_(incoming))
        with filling(out) as selected:
            mask.kernels.select(bitmap, values, selected)
    return result


def _by_slope(op: Any, grad: Tensor, x: Packed) -> Tensor | None:
    if not isinstance(x.codec, Derivative) or grad.shape != x.shape:
        return None
    result = x.empty(dtype=grad.dtype)
    for _, parts, (incoming, out) in x.slices(grad, result):
        x.codec.inner.decode(parts, x.kernels, out)
        out.mul_(incoming)
    return result


def _batch_norm(
    op: Any, grad: Tensor, x: Packed, weight: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...] | None:
    """With z = (x - mean) invstd: dL/dx = weight invstd (g - mean(g) - z mean(g z))."""
    *_, training, eps, needs = rest
    codec, dtype = x.codec, working_dtype(x.dtype)
    if not isinstance(codec, Standardized) or grad.shape != x.shape:
        return None
    ones = torch.ones_like(codec.invstd).flatten()
    zeros, weight_grad, bias_grad = (torch.zeros_like(ones) for _ in range(3))
    buffer, same_order = x.empty(x.rows, dtype), grad.permute(x.order).is_contiguous()

    def like_z(g: Tensor) -> Tensor:
        return g.to(dtype) if same_order else x.empty(len(g), dtype).copy_(g)

    for _, parts, (incoming,) in x.slices(grad):
        codec.inner.decode(parts, x.kernels, z := buffer[: len(incoming)])
        sums = op(
            like_z(incoming), z, ones, None, None, zeros, ones, True, eps, [False, True, True]
        )
        weight_grad += sums[1]
        bias_grad += sums[2]
    del buffer, z

    input_grad = None
    if needs[0]:
        input_grad = x.empty()
        scale = codec.invstd if weight is None else codec.invstd * weight.view_as(codec.invstd)
        per_sum = scale / -(grad.numel() // len(ones))
        by = Affine(per_sum * weight_grad.view_as(scale), per_sum * bias_grad.view_as(scale))
        for _, parts, (incoming, out) in x.slices(grad, input_grad):
            if training:
                with widened(out) as wide:
                    finish = Finish(by, like_z(incoming), scale)
                    codec.inner.decode_with(parts, x.kernels, wide, finish)
            else:
                torch.mul(incoming, scale, out=out)
    # Autograd casts each gradient to its tensor's dtype.
    return input_grad, weight_grad if needs[1] else None, bias_grad if needs[2] else None


def _pool(op: Any, grad: Tensor, x: Packed, *rest: Any) -> Tensor | None:
    """The stock op on a few examples at a time. Max pooling's last argument is its indices."""
    indices = rest[-1].packed if rest and isinstance(rest[-1], LazyPackedTensor) else None
    if not isinstance(x.codec, Blank) or (indices is None and rest and torch.is_tensor(rest[-1])):
        return None
    result, slicing = x.empty(), indices or x
    shape_only = x.empty(slicing.rows)
    for codec, parts, (incoming, out) in slicing.slices(grad, result):
        if indices:
            codec.decode(parts, indices.kernels, some := indices.empty(len(out)))
            rest = (*rest[:-1], some)
        out.copy_(op(incoming, shape_only[: len(out)], *rest))
    return result


_IN_SLICES: dict[Any, Callable[..., Any]] = {
    aten.threshold_backward.default: _masked,
    aten.hardtanh_backward.default: _masked,
    aten.gelu_backward.default: _by_slope,
    aten.silu_backward.default: _by_slope,
    aten.mish_backward.default: _by_slope,
    aten.hardswish_backward.default: _by_slope,
    aten.nll_loss_backward.default: nll_loss_backward,
    aten.convolution_backward.default: convolution_backward,
    aten.native_batch_norm_backward.default: _batch_norm,
    aten.max_pool2d_with_indices_backward.default: _pool,
    aten.max_pool3d_with_indices_backward.default: _pool,
    aten.avg_pool2d_backward.default: _pool,
    aten.avg_pool3d_backward.default: _pool,
    aten._adaptive_avg_pool2d_backward.default: _pool,
    aten._adaptive_avg_pool3d_backward.default: _pool,
}
