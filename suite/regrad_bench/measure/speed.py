"""Wall-clock time of a training step, in interleaved pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter

import torch
from scipy.stats import quantile_test
from torch import nn

from regrad_bench.measure.workload import Attach, Batch, Workload, sgd
from regrad_bench.records import Layout, Speed, Speedup, StepTimes

WARM_UP_STEPS = 2  # the first compiles and makes the momentum buffers; the second first uses them
MIN_PAIRS = 10  # from nine on, the interval leaves out the most extreme pair at each end
MAX_PAIRS = 200
SECONDS = 3.0  # quick steps get more pairs, until this is spent
LAYOUT_PAIRS = 4
LAYOUT_SECONDS = 1.0

TimedStep = Callable[[], StepTimes]


def measure_speed(workload: Workload, attach: Attach) -> Speed:
    batch = workload.first_batch()
    dense, rule = timed_step(workload.model(), batch), timed_step(workload.model(attach), batch)
    return summarise(time_pairs(dense, rule, MIN_PAIRS, SECONDS))


def faster_layout(workload: Workload) -> Layout:
    """The memory layout in which a dense step takes less time."""
    first, second = (
        replace(workload, layout="contiguous"),
        replace(workload, layout="channels_last"),
    )
    pairs = time_pairs(
        timed_step(first.model(), first.first_batch()),
        timed_step(second.model(), second.first_batch()),
        LAYOUT_PAIRS,
        LAYOUT_SECONDS,
    )
    return second.layout if median(a.total / b.total for a, b in pairs) > 1 else first.layout


def timed_step(model: nn.Module, batch: Batch) -> TimedStep:
    """A function that takes one training step and returns its times."""
    # At a rate of 0 the optimizer does all its work, yet the weights cannot drift towards NaN or
    # denormals, whose arithmetic runs at another speed.
    optimizer = sgd(model, lr=0.0)
    device = batch.images.device

    def step() -> StepTimes:
        start = _clock(device)
        loss = batch.loss(model(batch.images))
        forward_end = _clock(device)
        loss.backward()
        backward_end = _clock(device)
        optimizer.step()
        optimizer.zero_grad()
        end = _clock(device)
        return StepTimes(forward_end - start, backward_end - forward_end, end - backward_end)

    return step


def time_pairs(
    first: TimedStep, second: TimedStep, min_pairs: int, seconds: float
) -> list[tuple[StepTimes, StepTimes]]:
    """Times of (first, second), run as ABBA so that drift and cache effects hit both alike."""
    for _ in range(WARM_UP_STEPS):
        first()
        second()
    pairs: list[tuple[StepTimes, StepTimes]] = []
    deadline = perf_counter() + seconds
    while len(pairs) < min_pairs or (len(pairs) < MAX_PAIRS and perf_counter() < deadline):
        pairs.append((first(), second()))
        early = second()
        pairs.append((first(), early))
    return pairs


def summarise(pairs: Sequence[tuple[StepTimes, StepTimes]]) -> Speed:
    """Speed-ups and median times from pairs of (dense, rule)."""
    return Speed(
        backward=_speedup([dense.backward / rule.backward for dense, rule in pairs]),
        step=_speedup([dense.total / rule.total for dense, rule in pairs]),
        dense=_medians([dense for dense, _ in pairs]),
        rule=_medians([rule for _, rule in pairs]),
        pairs=len(pairs),
    )


def _speedup(ratios: Sequence[float]) -> Speedup:
    # Order statistics assume nothing about the noise, which is heavy-tailed on a busy machine.
    low, high = quantile_test(ratios, p=0.5).confidence_interval(0.95)
    return Speedup(median(ratios), float(low), float(high))


def _medians(steps: Sequence[StepTimes]) -> StepTimes:
    return StepTimes(
        median(step.forward for step in steps),
        median(step.backward for step in steps),
        median(step.optimizer for step in steps),
    )


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter()
