"""The methods for `Int8`, and where its kernels are faster than the stock layer.

tests/benchmarks/int8_speed.py shows where the limits lie.
"""

import math

import torch

from regrad._torch.native import has_amx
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
# Rounding is a pass over x, dL/dy and W, which the multiply-adds on each value must repay.
_PRODUCTS_PER_VALUE, _FEWEST_ROWS = 40, 32
# Under a filter, the kernel takes four examples at a time.
_FEWEST_EXAMPLES = 3
# Below this many multiply-adds, the cost of a call outweighs what is saved.
_FEWEST_PRODUCTS = 2**25


@RANKINGS.register(Int8)
def _by_speed(rule: Int8, job: Job) -> list[Choice]:
    if job.device.type != "cpu":
        return [Choice("exact", f"no 8-bit kernel is known to be faster on {job.device.type}")]
    if reason := _CPU.refusal_of_layer(job) or _why_slower_on_the_cpu(job):
        return [Choice("exact", reason)]
    return [Choice("fused_cpu", "multiplies in 8 bits"), Choice("exact", "")]


def _why_slower_on_the_cpu(job: Job) -> str | None:
    inputs, outputs = input_width(job.layer), output_width(job.layer)
    taps = math.prod(getattr(job.layer, "kernel_size", ()))
    products = taps * inputs * outputs
    if min(inputs, outputs) < FEWEST_CHANNELS or products < _PRODUCTS_PER_VALUE * (
        inputs + outputs
    ):
        return "too narrow to gain from 8 bits"
    if shape := job.grad_shape:
        rows = shape.numel() // outputs
        if rows < _FEWEST_ROWS or rows * products < _FEWEST_PRODUCTS:
            return "too small a call to gain from 8 bits"
        if taps > 1 and shape[0] < _FEWEST_EXAMPLES:
            return "too few examples to gain from 8 bits"
    if job.dtype == torch.bfloat16 and has_amx():
        return "this CPU multiplies bfloat16 with AMX, which the kernel does not use"
    return "this CPU has no fast 8-bit products" if cpu.isa() == "generic" else None
