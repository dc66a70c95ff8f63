"""Choosing the entries of dL/dy. Everything is checked before a pointer is taken."""

import math

import torch
from torch import Tensor

from regrad.kernels.cpu import abi
from regrad.kernels.cpu.tensors import check, empty, without_gaps

_SCOPES = ("example", "map", "channel")


class Entries:
    """The kept, non-zero entries of a dL/dy. Only this module makes them, so they are valid."""

    def __init__(
        self, shape: torch.Size, channels_last: bool, room: int, in_memory_order: bool = True
    ) -> None:
        self.shape, self._channels_last = shape, channels_last
        self._arrays = (
            torch.empty(shape[0], dtype=torch.int64, device="cpu"),
            torch.empty(shape[0], dtype=torch.int32, device="cpu"),
            torch.empty(room, dtype=torch.int32, device="cpu"),
            torch.empty(room, dtype=torch.float32, device="cpu"),
        )
        sizes = (shape[0], shape[1], shape[2:].numel(), channels_last, in_memory_order, room)
        self.struct = abi.CEntries(*sizes, *(array.data_ptr() for array in self._arrays))

    def to_dense(self) -> Tensor:
        """dL/dy with zeros for all that was dropped, in the layout that it came in."""
        dense = empty(self.shape, self._channels_last)
        abi.call("regrad_to_dense", self.struct, dense)
        return dense


def top_k(grad: Tensor, k: int, scope: str) -> Entries:
    """The k largest magnitudes in each scope of an (examples, channels, *positions) tensor."""
    check("grad", grad)
    if scope not in _SCOPES:
        raise ValueError(f"scope must be one of {_SCOPES}, not {scope!r}")
    channels, pixels = grad.shape[1], grad.shape[2:].numel()
    candidates = (channels * pixels, pixels, channels)[_SCOPES.index(scope)]
    if not 1 <= k <= candidates:
        raise ValueError(f"k must be between 1 and {candidates}, not {k}")
    grad, channels_last = without_gaps(grad)
    entries = Entries(grad.shape, channels_last, k * (grad.numel() // candidates), scope != "map")
    abi.call("regrad_top_k", entries.struct, grad, k, _SCOPES.index(scope))
    return entries


def sample(
    grad: Tensor,
    starts: Tensor,
    run_examples: int,
    keep: float | None,
    variance: float | None = None,
    positions: bool = False,
) -> Entries:
    """Entries, or whole positions, sampled by size and divided by their probabilities.

    Give the expected fraction `keep` or the relative `variance` to add. Each channel has a running
    sum over every `run_examples` examples; `starts` holds where they begin, in units of 2⁻²⁴.
    """
    check("grad", grad)
    amount = keep if variance is None else variance if keep is None else None
    if amount is None or not 0 < amount < math.inf:
        raise ValueError(f"give a positive keep or variance, not {keep} and {variance}")
    wanted = (-(-len(grad) // max(run_examples, 1)), 1 if positions else grad.shape[1])
    if run_examples < 1 or starts.shape != wanted or starts.dtype != torch.int32:
        raise ValueError(f"starts must be int32 of shape {wanted}, for runs of {run_examples}")
    starts = starts.cpu().contiguous() % 2**24
    budget = abi.CBudget(keep or 0, variance or 0)
    draw = abi.CDraw(0, run_examples, starts.data_ptr())
    grad, channels_last = without_gaps(grad)
    if not positions:
        return _sample(grad, channels_last, budget, draw)

    norms = empty(torch.Size((len(grad), 1, *grad.shape[2:])), False)
    abi.call("regrad_norms", Entries(grad.shape, channels_last, 0).struct, grad, norms)
    kept = _sample(norms, True, budget, draw)
    entries = Entries(grad.shape, channels_last, draw.total * grad.shape[1], channels_last)
    abi.call("regrad_expand", entries.struct, grad, norms, kept.struct)
    return entries


def _sample(units: Tensor, channels_last: bool, budget: abi.CBudget, draw: abi.CDraw) -> Entries:
    abi.call("regrad_threshold", units, units.numel(), budget)
    draw.cut = budget.cut
    room = int(1.02 * budget.expected + 8 * math.sqrt(budget.expected))
    while True:  # the count is random; if it overflows, the same draw runs again with room for it
        entries = Entries(units.shape, channels_last, room, channels_last)
        abi.call("regrad_sample", entries.struct, units, draw)
        if draw.total <= room:
            return entries
        room = draw.total
