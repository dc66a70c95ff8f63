"""The allocator's peak over a step: CUDA's own count, or a sum of the profiler's memory events."""

import gc
import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import nn
from torch.autograd.profiler import profile, record_function

from regrad_bench.measure.garbage import quick_collections
from regrad_bench.records import Footprint, Memory
from regrad_bench.tasks.workload import Attach, Batch, Workload

_FORWARD, _BACKWARD = "regrad_bench::forward", "regrad_bench::backward"
SPANS = 50  # of each pass, in a timeline
UNEVEN_STEPS = 12  # that are measured if the first two differ


def measure_memory(workload: Workload, attach: Attach) -> Memory:
    batch = workload.first_batch()
    with quick_collections():
        dense = footprint(workload.model(), batch)
        return Memory(dense, highest_footprint(workload.model(attach), batch))


def highest_footprint(model: nn.Module, batch: Batch) -> Footprint:
    """A rule's steps may differ, by chance or by a schedule, and the worst one must fit."""
    found = [footprint(model, batch), warm_footprint(model, batch)]
    if found[0].peak_bytes != found[1].peak_bytes:
        found += [warm_footprint(model, batch) for _ in range(UNEVEN_STEPS - len(found))]
    return max(found, key=lambda each: each.peak_bytes)


def footprint(model: nn.Module, batch: Batch) -> Footprint:
    """What a forward and backward pass allocates, beyond what exists before it."""
    batch.loss_of(model).backward()  # compiling and calibrating are not the step's
    return warm_footprint(model, batch)


def warm_footprint(model: nn.Module, batch: Batch) -> Footprint:
    """Of a model that has already made one such pass."""
    # Anything older that died inside the measurement would be subtracted from the sum.
    model.zero_grad()
    gc.collect()
    return (_from_cuda if batch.device.type == "cuda" else _from_profiler)(model, batch)


def _from_cuda(model: nn.Module, batch: Batch) -> Footprint:
    # The allocator counts on the host, as work is queued, so nothing need wait for the GPU.
    device = batch.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    loss = batch.loss_of(model)
    saved = torch.cuda.memory_allocated(device) - before
    loss.backward()
    model.zero_grad()
    return Footprint(torch.cuda.max_memory_allocated(device) - before, saved)


def _from_profiler(model: nn.Module, batch: Batch) -> Footprint:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with profile(profile_memory=True) as profiler:
        with record_function(_FORWARD):
            loss = batch.loss_of(model)
        with record_function(_BACKWARD):
            loss.backward()
        # The allocator forgets a block's size only if it is freed while a profile runs.
        del loss
        model.zero_grad()

    assert profiler.kineto_results is not None
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    forward, backward = (event for event in events if event.name() in (_FORWARD, _BACKWARD))
    device = batch.device.type
    changes = [
        event
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    ]
    times = [event.start_ns() for event in changes]
    totals = list(accumulate((event.nbytes() for event in changes), initial=0))
    moments = forward.start_ns(), forward.end_ns(), backward.end_ns()
    return Footprint(
        peak_bytes=max(totals),
        saved_bytes=totals[bisect_right(times, forward.end_ns())],
        timeline=tuple(
            size for span in pairwise(moments) for size in _highest(times, totals, *span)
        ),
    )


def _highest(times: Sequence[int], totals: Sequence[int], start: int, end: int) -> list[int]:
    """The highest total in each span. `totals[i]` is the one before the change at `times[i]`."""
    edges = [bisect_right(times, start + (end - start) * i // SPANS) for i in range(SPANS + 1)]
    return [max(totals[first : last + 1]) for first, last in pairwise(edges)]
