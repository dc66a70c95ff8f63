"""For each op, the form in which its backward pass gets each saved tensor.

An op that is not listed keeps its tensors whole. That covers the losses, and every op whose
gradient a small error would ruin: one that divides by what it saved, or tests it for equality.
Fused attention is one: it subtracts a sum over its output from terms that it computes anew.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from regrad.compression.codecs import Bitmap, Blank, Codec, Logits, Offsets, Standardized
from regrad.compression.graph import Node, makes_weight, may_be_probability, saved_by
from regrad.compression.layout import memory_order, working_dtype
from regrad.compression.saved import Saved
from regrad.methods import own_backward


class Form(NamedTuple):
    saved: Saved | None
    lossless: Codec | None = None  # None: the rule's codec, if it has one
    of_layer: bool = False  # saved by a layer, and so by no loss
    in_slices: bool = False
    around: Callable[[Codec], Codec] | None = None  # wraps the rule's codec, or replaces it
    fragile: bool = False  # a loss may divide by the op's result, so whole unless a layer follows
    mend: Callable[[Tensor], Tensor] | None = None  # of the decoded tensor


StoragePlan = Callable[[Node], Iterator[Form]]
_STATISTICS = ("result1", "result2")  # a norm's mean and invstd


class Entry(NamedTuple):
    plan: StoragePlan
    last: str | None  # the last output that it reads, which is saved only after the op has run


def _input(node: Node, slot: str = "input", edge: int = 0) -> Saved | None:
    """The saved input, unless it is a weight."""
    return None if makes_weight(node.next_functions[edge][0]) else saved_by(node, slot)


def _layer_with_rule(node: Node) -> Iterator[Form]:
    """The Function through which other rules run a linear map. It saves the input first."""
    yield Form(_input(node, "tensors"), of_layer=True)


def _convolution(node: Node) -> Iterator[Form]:
    frozen = node.next_functions[1][0] is None  # dL/dx needs no input
    yield Form(_input(node), Blank() if frozen else None, of_layer=True, in_slices=True)


def _product(node: Node, slots: tuple[str, str]) -> Iterator[Form]:
    """An operand that needs no gradient may be a frozen weight's copy, unless it meets a weight."""
    makers = [before for before, _ in node.next_functions[-2:]]
    weights = [makes_weight(maker) for maker in makers]
    for slot, maker, is_weight, meets_weight in zip(
        slots, makers, weights, reversed(weights), strict=True
    ):
        saved = saved_by(node, slot)
        if saved and not is_weight and (saved.needs_grad or meets_weight):
            fragile = not meets_weight and may_be_probability(maker)
            yield Form(saved, of_layer=meets_weight, fragile=fragile)


def _multiplication(node: Node) -> Iterator[Form]:
    for edge, slot in enumerate(("self", "other")):
        saved = _input(node, slot, edge)
        if saved and saved.needs_grad:
            yield Form(saved, fragile=may_be_probability(node.next_functions[edge][0]))
        elif saved and saved.can_shrink and (scale := _dropout_scale(saved.whole)):
            yield Form(saved, Bitmap(inside=scale))


def _dropout_scale(noise: Tensor | None) -> float | None:
    """On a CPU, dropout multiplies by a tensor of zeros and one other value."""
    if noise is None or not (noise.is_cpu and noise.is_floating_point()):
        return None
    scale = float(noise.max())
    return scale if scale > 0 and (noise == scale).logical_or_(noise == 0).all() else None


def _activation(node: Node, slot: str, fragile: bool = False) -> Iterator[Form]:
    if not makes_weight(node):
        yield Form(saved_by(node, slot), fragile=fragile)


def _probability(
    node: Node, signed: bool = False, mend: Callable[[Tensor], Tensor] | None = None
) -> Iterator[Form]:
    """Whatever else reads it, a loss may too. float64 has too wide a range for its logits."""
    saved = saved_by(node, "result")
    if saved and saved.dtype != torch.float64 and not makes_weight(node):
        yield Form(saved, around=lambda _: Logits(signed), mend=mend)


def _softmax(node: Node) -> Iterator[Form]:
    """Backward cancels what a row of its gradient has in common only if the row sums to 1."""
    dim = ctypes.c_int64(node._saved_dim).value  # torch shows a negative one as unsigned

    def normalize(p: Tensor) -> Tensor:
        total = p.sum(dim, keepdim=True, dtype=working_dtype(p.dtype))
        return p.div_(total.masked_fill_(total == 0, 1))

    return _probability(node, mend=normalize)


def _bitmap(node: Node, slot: str, in_slices: bool = False) -> Iterator[Form]:
    yield Form(saved_by(node, slot), Bitmap(), in_slices=in_slices)


def _leaky_relu(node: Node, slot: str) -> Iterator[Form]:
    yield Form(saved_by(node, slot), Bitmap(nan_inside=False))


def _hardsigmoid(node: Node) -> Iterator[Form]:
    yield Form(saved_by(node, "self"), Bitmap(-3.0, 3.0, outside=-math.inf, nan_inside=False))


def _hardtanh(node: Node) -> Iterator[Form]:
    saved = saved_by(node, "self")
    if saved is None or (x := saved.whole) is None:
        return
    # At a NaN, the CPU's vector loop gives 0 and its scalar loop the gradient.
    if saved.can_shrink and x.is_cpu and x.max().isnan():
        return
    bounds = node._saved_min_val, node._saved_max_val
    low, high = torch.tensor(bounds, dtype=working_dtype(x.dtype), device="cpu").tolist()
    # Bitmap needs a value other than 0, which the dtype holds between the bounds.
    inside = float(torch.tensor((low + high) / 2 or high / 2, dtype=x.dtype, device="cpu"))
    if inside and low < inside < high:
        yield Form(saved, Bitmap(low, high, inside, -math.inf), in_slices=True)


def _norm(
    node: Node, slots: tuple[str, str], fit: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
) -> Iterator[Form]:
    """`fit(x, *statistics)` gives the mean and invstd, shaped to broadcast."""
    found = [_input(node), *(saved_by(node, slot) for slot in slots)]
    x, mean, spread = (None if saved is None else saved.whole for saved in found)
    if x is not None and mean is not None and spread is not None and x.numel():
        dtype = working_dtype(x.dtype)
        mean, invstd = fit(x, mean.to(dtype), spread.to(dtype))
        around = partial(Standardized, mean=mean, invstd=invstd)
        yield Form(found[0], of_layer=True, in_slices="Batch" in node.name(), around=around)


def _layer_norm(node: Node) -> Iterator[Form]:
    return _norm(node, _STATISTICS, lambda _, *statistics: statistics)


def _group_norm(node: Node) -> Iterator[Form]:
    def by_channel(x: Tensor, *statistics: Tensor) -> list[Tensor]:
        shape, width = (*x.shape[:2], *[1] * (x.dim() - 2)), x.shape[1] // node._saved_group
        return [each.repeat_interleave(width, 1).view(shape) for each in statistics]

    return _norm(node, _STATISTICS, by_channel)


def _batch_norm(node: Node) -> Iterator[Form]:
    def by_channel(x: Tensor, *statistics: Tensor) -> list[Tensor]:
        return [each.view(1, -1, *[1] * (x.dim() - 2)) for each in statistics]

    def from_running(x: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
        eps = node._saved_eps if node.name() == "NativeBatchNormBackward0" else node._saved_epsilon
        return by_channel(x, mean.clone(), (variance + eps).rsqrt())

    if node._saved_training:
        yield from _norm(node, _STATISTICS, by_channel)
    elif node.next_functions[1][0] is None:  # frozen: only dL/dweight would read x
        yield Form(_input(node), Blank(), of_layer=True)
    else:
        yield from _norm(node, ("running_mean", "running_var"), from_running)


def _pool(node: Node) -> Iterator[Form]:
    yield Form(saved_by(node, "self"), Blank(), in_slices=True)


def _max_pool(node: Node, dims: int) -> Iterator[Form]:
    x, indices = saved_by(node, "self"), saved_by(node, "result1")
    if x is None or x.whole is None or indices is None or indices.whole is None:
        return
    if indices.can_shrink and memory_order(indices.whole)[0] < indices.whole.dim() - dims:
        size, stride, padding, dilation = (
            values * (dims // len(values))
            for values in (
                node._saved_kernel_size,
                node._saved_stride or node._saved_kernel_size,
                node._saved_padding,
                node._saved_dilation,
            )
        )
        starts, reach = indices.whole.new_zeros(()), 0
        for dim in range(-dims, 0):
            along = torch.arange(indices.whole.shape[dim], device=starts.device)
            width = x.whole.shape[dim]
            starts = starts[..., None] * width + along * stride[dim] - padding[dim]
            reach = reach * width + (size[dim] - 1) * dilation[dim]
        yield Form(indices, Offsets(starts, reach), in_slices=True)
    yield from _pool(node)


def _each(names: str, plan: StoragePlan, last: str | None = None) -> dict[str, Entry]:
    """The name of autograd's node is the op's with "Backward0", or another number, after it."""
    full = (name if "Backward" in name else f"{name}Backward0" for name in names.split())
    return dict.fromkeys(full, Entry(plan, last))


PLANS: dict[str, Entry] = {
    **_each("Convolution", _convolution),
    **_each(own_backward.NODE_NAME, _layer_with_rule),
    **_each("Addmm", partial(_product, slots=("mat1", "mat2"))),
    **_each("Mm Bmm", partial(_product, slots=("self", "mat2"))),
    **_each("Baddbmm", partial(_product, slots=("batch1", "batch2"))),
    **_each("Mul", _multiplication),
    **_each("NativeBatchNorm CudnnBatchNorm MiopenBatchNorm", _batch_norm, "result2"),
    **_each("NativeLayerNorm", _layer_norm, "result2"),
    **_each("NativeGroupNorm", _group_norm, "result2"),
    **_each("Gelu Silu Mish Hardswish", partial(_activation, slot="self")),
    **_each("Softplus Elu", partial(_activation, slot="self", fragile=True)),
    **_each("EluBackward1", partial(_activation, slot="result", fragile=True), "result"),
    **_each("Sigmoid", _probability, "result"),
    **_each("Tanh", partial(_probability, signed=True), "result"),
    **_each("Softmax SafeSoftmax", _softmax, "result"),
    **_each("Relu", partial(_bitmap, slot="result", in_slices=True), "result"),
    **_each("LeakyRelu", partial(_leaky_relu, slot="self")),
    **_each("LeakyReluBackward1", partial(_leaky_relu, slot="result"), "result"),
    **_each("Hardsigmoid", _hardsigmoid),
    **_each("Hardtanh", _hardtanh),
    **_each("NativeDropout", partial(_bitmap, slot="result1"), "result1"),
    **_each("MaxPool2DWithIndices", partial(_max_pool, dims=2), "result1"),
    **_each("MaxPool3DWithIndices", partial(_max_pool, dims=3), "result1"),
    **_each("AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D", _pool),
}
