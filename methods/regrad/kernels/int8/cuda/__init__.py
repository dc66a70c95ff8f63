"""8-bit products in Triton, for Linear layers and 1×1 convolutions. Importing it imports Triton.

A backward pass reads dL/dy once, for both of its roundings and dL/db, and W once. Nothing waits for
the GPU, and the work goes to the current stream of the tensors' device.
"""

import torch
from torch import Tensor

from regrad.core.ops import ConvOp, Gradients, Needs, Op
from regrad.kernels.cuda.tensors import check
from regrad.kernels.int8 import BackwardSeeds, Rounded, is_pointwise
from regrad.kernels.int8.cuda import strides
from regrad.kernels.int8.cuda.product import multiply
from regrad.kernels.int8.cuda.rounding import Rounding, SumSteps, quantize
from regrad.kernels.int8.stock import Scalings


def round_input(x: Tensor, weight_shape: torch.Size, op: Op, seed: int) -> Rounded:
    check(x=x)
    strides.output_shape(x.shape, weight_shape, op)
    rounding = Rounding(Scalings(x.shape, weight_shape, op).input_for_weight, seed)
    with torch.cuda.device_of(x):
        return quantize(x, along_examples=rounding)[1]


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: Op, seed: int | None
) -> tuple[Tensor, Rounded | None]:
    check(x=x, weight=weight)
    shape = strides.output_shape(x.shape, weight.shape, op)
    if bias is not None:
        check(x=x, bias=(bias := bias.broadcast_to(1, len(weight)).contiguous()))
    table = Scalings(x.shape, weight.shape, op)
    nearest = Rounding(table.input_for_output, None)
    for_weight = None if seed is None else Rounding(table.input_for_weight, seed)
    with torch.cuda.device_of(x):
        if isinstance(op, ConvOp) and not is_pointwise(weight.shape, op):
            check(x=(read := strides.read_pixels(x, op)))
            rows = quantize(read, nearest)[0]
            saved = quantize(x, along_examples=for_weight)[1] if for_weight else None
        else:
            rows, saved, _ = quantize(x, nearest, for_weight)
        filters = quantize(weight, Rounding(table.weight_for_output, None))[0]
        return _as_batch(multiply(rows, filters, x.dtype, bias), shape), saved


def backward(
    grad: Tensor,
    saved: Rounded | None,
    input_shape: torch.Size,
    weight: Tensor,
    op: Op,
    seeds: BackwardSeeds,
    needs: Needs,
) -> Gradients:
    check(grad=grad, weight=weight)
    if grad.shape != (shape := strides.output_shape(input_shape, weight.shape, op)):
        raise ValueError(f"grad has shape {tuple(grad.shape)}, not {tuple(shape)}")
    table = Scalings(input_shape, weight.shape, op)
    sliding = op if isinstance(op, ConvOp) and not is_pointwise(weight.shape, op) else None
    dx = dw = None
    with torch.cuda.device_of(grad):
        for_input, for_weight, db = quantize(
            grad,
            Rounding(table.grad_for_input, seeds.grad) if needs.input else None,
            Rounding(table.grad_for_weight, seeds.grad) if needs.weight else None,
            summed=needs.bias,
        )
        if needs.input:
            filters = quantize(weight, None, Rounding(table.weight_for_input, seeds.weight))[1]
            dx = _as_batch(multiply(for_input, filters, grad.dtype), shape)
            dx = strides.spread_pixels(dx, input_shape, sliding) if sliding else dx
            del for_input, filters  # before dL/dW is allocated
        if needs.weight:
            held = SumSteps.of(input_shape, table.input_for_weight)
            saved = _checked(saved, held.shape(input_shape[1]), grad.device)
            if sliding:
                read = SumSteps.of(shape, table.grad_for_weight)
                saved = strides.read_codes(saved, input_shape[2:], held, read, sliding)
            dw = multiply(for_weight, saved, grad.dtype).view(weight.shape)
    return Gradients(dx, dw, db)


def _as_batch(rows: Tensor, like: torch.Size) -> Tensor:
    return rows.view(like[0], *like[2:], -1).movedim(-1, 1)


def _checked(saved: Rounded | None, shape: tuple[int, ...], device: torch.device) -> Rounded:
    """A saved-tensor hook may have handed back anything."""
    wanted = [(shape, torch.int8, device), (shape[:2], torch.float32, device)]
    if saved is None or [(part.shape, part.dtype, part.device) for part in saved] != wanted:
        raise ValueError("the saved codes are not those that the GPU kernels made of this x")
    return Rounded(*(part.contiguous() for part in saved))
