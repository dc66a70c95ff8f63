"""The methods for `Int8`, and where its kernels are faster than the stock layer.

tests/benchmarks/int8_speed.py shows where the limits lie.
"""

import math
from typing import NamedTuple

import torch

from regrad._torch.native import has_amx, has_avx512_bfloat16, has_avx512_vnni
from regrad.core.layers import input_width, output_width
from regrad.kernels.int8 import cpu
from regrad.methods.auto import OWN_METHODS, RANKINGS, Choice
from regrad.methods.base import Job
from regrad.methods.exact import Exact
from regrad.methods.int8 import Int8Function
from regrad.methods.int8_cpu import Int8Cpu
from regrad.methods.int8_cuda import Int8Cuda
from regrad.rules import Int8

_CPU = Int8Cpu()
OWN_METHODS.register(Int8)(
    {"function": Int8Function(), "fused_cpu": _CPU, "fused_cuda": Int8Cuda(), "exact": Exact()}
)

FEWEST_CHANNELS = 32


class _Minimums(NamedTuple):
    """What a call needs to gain from 8 bits."""

    # Rounding is a pass over x, dL/dy and W, which the multiply-adds on each value must repay.
    products_per_value: int
    rows: int
    products: int  # with fewer multiply-adds, the cost of a call outweighs what is saved
    examples: int  # under a filter, the kernel takes four at a time


_MINIMUMS = _Minimums(40, 32, 2**25, 3)
_MINIMUMS_WITH_VNNI = _MINIMUMS._replace(products_per_value=24)
# A CPU's own bfloat16 products run at twice float32's rate, and so at half of 8 bits'.
_MINIMUMS_AGAINST_BFLOAT16 = _Minimums(64, 128, 2**26, 4)


@RANKINGS.register(Int8)
def _by_speed(rule: Int8, job: Job) -> list[Choice]:
    if job.device.type != "cpu":
        return [Choice("exact", f"no 8-bit kernel is known to be faster on {job.device.type}")]
    if reason := _CPU.refusal_of_layer(job) or _why_slower_on_the_cpu(job):
        return [Choice("exact", reason)]
    return [Choice("fused_cpu", "multiplies in 8 bits"), Choice("exact", "")]


def _why_slower_on_the_cpu(job: Job) -> str | None:
    least, gain = _MINIMUMS_WITH_VNNI if has_avx512_vnni() else _MINIMUMS, "to gain from 8 bits"
    if job.dtype == torch.bfloat16:
        if has_amx():
            return "this CPU multiplies bfloat16 with AMX, which the kernel does not use"
        if has_avx512_bfloat16():
            least, gain = _MINIMUMS_AGAINST_BFLOAT16, "for 8 bits to beat this CPU's bfloat16"
    inputs, outputs = input_width(job.layer), output_width(job.layer)
    taps = math.prod(getattr(job.layer, "kernel_size", ()))
    products = taps * inputs * outputs
    repaid = products >= least.products_per_value * (inputs + outputs)
    if min(inputs, outputs) < FEWEST_CHANNELS or not repaid:
        return f"too narrow {gain}"
    if shape := job.grad_shape:
        rows = shape.numel() // outputs
        if rows < least.rows or rows * products < least.products:
            return f"too small a call {gain}"
        if taps > 1 and shape[0] < least.examples:
            return f"too few examples {gain}"
    return "this CPU has no fast 8-bit products" if cpu.isa() == "generic" else None
