"""Which method a layer gets."""

import warnings
from functools import cache
from typing import NamedTuple

from torch import nn

from regrad.errors import Unsupported
from regrad.core.layers import input_width, label
from regrad.methods import BUILT_IN, METHODS
from regrad.methods.base import Job
from regrad.methods.fused_cpu import NOT_BUILT
from regrad.rules import Sample, TopK

# The kernel takes about twice dense's time for each entry, so it wins up to this share...
_SPARSE = 0.5
# ...or up to this one, where the input has too few channels to fill a vector.
_NARROW, _SPARSE_IF_NARROW = 16, 0.2
# With groups it is scalar: an entry costs the group's input channels, plus this many to find them.
_GROUPED_OVERHEAD = 3
# With fewer rows, a Linear layer's time goes into moving its weight, which the kernel does twice.
_FEWEST_ROWS = 32
# Gathering whole channels pays from this many input channels, unless very few are kept.
_WIDE, _FEW_CHANNELS = 32, 0.15
# Where the GPU kernels save arithmetic. They have been timed in half precision only.
_WHOLE = ("channel", "position")


class Choice(NamedTuple):
    method: str
    reason: str

    @staticmethod
    def by_name(method: str) -> "Choice":
        return Choice(method, "asked for by name")


def choose(name: str, job: Job, asked: str) -> Choice:
    """The method asked for, or under "auto" the first in order of speed that can do the job."""
    if job.dtype.is_complex:
        raise Unsupported(f"layer {label(name)!r}: no method takes complex numbers")
    ranked = _by_speed(job) if asked == "auto" else [Choice.by_name(asked)]
    refusal = None
    for method, reason in ranked:
        passed_over, refusal = refusal, METHODS[method].why_not(job)
        if refusal is None:
            return Choice(method, passed_over or reason)
        if asked == "auto" and refusal.startswith(NOT_BUILT):
            _warn_once(f"regrad goes on with slower methods, because {refusal}")
            refusal = NOT_BUILT
    rules = " with ".join(type(rule).__name__ for rule in job.rules)
    able = [other for other in BUILT_IN if METHODS[other].why_not(job) is None]
    advice = f"Use {' or '.join(able)}" if able else "Leave it out of layers="
    raise Unsupported(f"{asked} cannot do {rules} on layer {label(name)!r}: {refusal}. {advice}")


def _by_speed(job: Job) -> list[Choice]:
    """The methods, fastest first. tests/benchmarks/test_methods.py shows where the limits lie."""
    stock_ops = [
        Choice("function", "stock ops, with no work repeated"),
        Choice("hooks", "reaches any layer"),
    ]
    if job.sparse_rows:
        return [Choice("function", "gives dL/dW as sparse rows")]
    rule = job.gradient_rule
    if not isinstance(rule, TopK | Sample) or not job.stock:
        return stock_ops
    if job.device.type == "cuda" and job.dtype.itemsize == 2 and rule.scope in _WHOLE:
        return [Choice("fused_cuda", "multiplies the kept channels or positions alone"), *stock_ops]
    if job.device.type != "cpu":
        return stock_ops
    sparse = Choice("fused_cpu", "computes from the kept entries alone")
    dense = [Choice("fused_select", "the sparse kernel would be slower"), *stock_ops]
    share = rule.share(job.grad_shape)

    linear = job.is_linear
    groups = getattr(job.layer, "groups", 1)
    width = input_width(job.layer) // groups
    if linear and rule.scope == "position":
        return [Choice("function", "runs the stock backward on the kept rows"), *dense]
    if linear and job.grad_shape and job.grad_shape[0] < _FEWEST_ROWS:
        return dense
    if rule.scope == "channel":
        kernel_wins = isinstance(job.layer, nn.Conv2d) and groups == 1 and share <= _FEW_CHANNELS
        if width >= _WIDE and not kernel_wins:
            return [Choice("function", "runs the stock backward on the kept channels"), *dense]
    if groups > 1:  # a share of 0 is unknown, and a variance budget mostly keeps too much
        pays = 0 < share <= _SPARSE / (width + _GROUPED_OVERHEAD)
    else:
        pays = share <= (_SPARSE if width >= _NARROW else _SPARSE_IF_NARROW)
    return [sparse, *dense] if pays else dense


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
