"""Sample's cut, by the rule's own Newton iteration, with no word to the host on when it ends.

A fixed number of launches each take one step with the whole GPU, or return at once if the cut is
found. A last launch of one program takes as many more steps as are needed, which is usually none.
"""

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tiles import cdiv, fitted

_FIELDS = tl.constexpr(8)  # that a program hands to the next launch: 3 tallies, 5 of state
_INFINITY = tl.constexpr(math.inf)


def find_cut(units: Tensor, keep: float | None, variance: float | None) -> Tensor:
    """The float32 cut for a flat tensor without gaps, such that p = min(1, |unit| / cut)."""
    amount = keep if variance is None else variance if keep is None else None
    if amount is None or not 0 < amount < math.inf:
        raise ValueError(f"give a positive keep or variance, not {keep} and {variance}")
    total = units.numel()
    # Triton would round a float argument to float32, so its bits go as an integer.
    (target,) = struct.unpack("q", struct.pack("d", amount * total if keep else amount))
    block = fitted(total, tiles.STREAMED // 2)
    blocks = cdiv(total, block)
    programs = fitted(blocks, fitted(tiles.resident_programs(units.device), 2**10))
    # The larger the tensor, the more it would cost to leave a step to one program.
    shared_steps = 2 * (blocks // tiles.SHORTEST_SPLIT).bit_length()

    before = None
    for last in [False] * shared_steps + [True]:
        after = units.new_empty(
            1 if last else (programs, _FIELDS.value), dtype=torch.float32 if last else torch.float64
        )
        launch(_newton, 1 if last else programs)(
            units,
            total,
            target,
            before,
            after,
            BY_VARIANCE=keep is None,
            LAST=last,
            PROGRAMS=programs,
            BLOCK=block,
            num_warps=8,
        )
        before = after
    return after


@triton.jit
def _tally(units: tl.tensor, total: tl.tensor, cut: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The number, sum and sum of squares of this program's finite sizes in (0, cut]."""
    counts = tl.full((BLOCK,), 0, tl.int32)
    sums = tl.full((BLOCK,), 0, tl.float64)
    squares = tl.full((BLOCK,), 0, tl.float64)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, total, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        size = tl.abs(tl.load(units + index, index < total, 0).to(tl.float64))
        small = (size > 0) & (size <= cut) & (size < _INFINITY)
        size = tl.where(small, size, 0)
        counts += small.to(tl.int32)
        sums += size
        squares += size * size
    return tl.sum(counts.to(tl.float64)), tl.sum(sums), tl.sum(squares)


@triton.jit
def _step(
    count: tl.tensor,
    total: tl.tensor,
    squares: tl.tensor,
    cut: tl.tensor,
    last_count: tl.tensor,
    nonzero: tl.tensor,
    energy: tl.tensor,
    target: tl.tensor,
    BY_VARIANCE: tl.constexpr,
) -> tuple:
    """From the tallies below a cut: the next cut, whether to go on, and what the first found."""
    nonzero = tl.maximum(nonzero, count)
    energy = tl.maximum(energy, squares)
    if BY_VARIANCE:
        keeps_all = nonzero == 0
        top, bottom = target * energy + squares, total
    else:
        keeps_all = nonzero <= target
        top, bottom = total, target - (nonzero - count)
    going = (count > 0) & (count < last_count) & (bottom > 0) & (not keeps_all)
    cut = tl.where(going, top / tl.where(going, bottom, 1), tl.where(keeps_all, 0, cut))
    return cut, going, nonzero, energy


@triton.jit(do_not_specialize=["target_bits"])
def _newton(
    units: tl.tensor,
    total: tl.tensor,
    target_bits: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    BY_VARIANCE: tl.constexpr,
    LAST: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    target = target_bits.to(tl.int64).to(tl.float64, bitcast=True)
    zero = tl.full((), 0, tl.float64)
    if before is None:
        cut, going, nonzero, energy = zero + _INFINITY, zero == 0, zero, zero
        last_count = zero + _INFINITY
    else:
        cut, going = tl.load(before + 3), tl.load(before + 4) != 0
        nonzero, energy, last_count = tl.load(before + 5), tl.load(before + 6), tl.load(before + 7)
        if going:
            tallies = before + tl.arange(0, PROGRAMS) * _FIELDS
            count = tl.sum(tl.load(tallies))
            sums, squares = tl.sum(tl.load(tallies + 1)), tl.sum(tl.load(tallies + 2))
            cut, going, nonzero, energy = _step(
                count, sums, squares, cut, last_count, nonzero, energy, target, BY_VARIANCE
            )
            last_count = count

    if LAST:
        while going:
            count, sums, squares = _tally(units, total, cut, BLOCK)
            cut, going, nonzero, energy = _step(
                count, sums, squares, cut, last_count, nonzero, energy, target, BY_VARIANCE
            )
            last_count = count
        tl.store(after, cut.to(tl.float32))
    else:
        own = after + tl.program_id(0) * _FIELDS
        if going:
            count, sums, squares = _tally(units, total, cut, BLOCK)
            tl.store(own, count)
            tl.store(own + 1, sums)
            tl.store(own + 2, squares)
        tl.store(own + 3, cut)
        tl.store(own + 4, tl.where(going, zero + 1, zero))
        tl.store(own + 5, nonzero)
        tl.store(own + 6, energy)
        tl.store(own + 7, last_count)
