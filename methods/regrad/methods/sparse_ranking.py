"""The methods for `TopK` and `Sample`, fastest first.

tests/benchmarks/test_methods.py shows where the limits lie.
"""

from torch import nn

from regrad.core.layers import input_width
from regrad.methods.auto import RANKINGS, STOCK_OPS, Choice
from regrad.methods.base import Job
from regrad.rules import Sample, TopK

# The kernel takes about twice dense's time for each entry, so it wins up to this fraction...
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


@RANKINGS.register(TopK, Sample)
def _by_speed(rule: TopK | Sample, job: Job) -> list[Choice]:
    if job.sparse_rows:
        return [Choice("function", "gives dL/dW as sparse rows")]
    if not job.stock:
        return STOCK_OPS
    if job.device.type == "cuda" and job.dtype.itemsize == 2 and rule.scope in _WHOLE:
        return [Choice("fused_cuda", "multiplies the kept channels or positions alone"), *STOCK_OPS]
    if job.device.type != "cpu":
        return STOCK_OPS
    sparse = Choice("fused_cpu", "computes from the kept entries alone")
    dense = [Choice("fused_select", "the sparse kernel would be slower"), *STOCK_OPS]
    fraction = rule.fraction_kept(job.grad_shape)

    linear = job.is_linear
    groups = getattr(job.layer, "groups", 1)
    width = input_width(job.layer) // groups
    if linear and rule.scope == "position":
        return [Choice("function", "runs the stock backward on the kept rows"), *dense]
    if linear and job.grad_shape and job.grad_shape[0] < _FEWEST_ROWS:
        return dense
    if rule.scope == "channel":
        kernel_wins = isinstance(job.layer, nn.Conv2d) and groups == 1 and fraction <= _FEW_CHANNELS
        if width >= _WIDE and not kernel_wins:
            return [Choice("function", "runs the stock backward on the kept channels"), *dense]
    if groups > 1:  # a fraction of 0 is unknown, and a variance budget mostly keeps too much
        pays = 0 < fraction <= _SPARSE / (width + _GROUPED_OVERHEAD)
    else:
        pays = fraction <= (_SPARSE if width >= _NARROW else _SPARSE_IF_NARROW)
    return [sparse, *dense] if pays else dense
