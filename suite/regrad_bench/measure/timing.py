"""Clocks, and timing two things in interleaved pairs. It knows nothing of cells or records."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from statistics import median
from time import perf_counter
from typing import TypeVar

import torch

T = TypeVar("T")

WARM_UP_STEPS = 2  # the first compiles and makes the momentum buffers; the second first uses them
MAX_PAIRS = 200


class Stopwatch:
    """Times consecutive stretches of work on a device, from when it is made.

    On a GPU a lap is an event in the stream, so the host runs ahead as it does in training.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._readings: list[float] = []
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self.lap()

    def lap(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))
            return
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        self._readings.append(perf_counter())

    def seconds(self) -> list[float]:
        """The length of each stretch."""
        if not self._events:
            return [end - start for start, end in pairwise(self._readings)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]


def time_pairs(
    first: Callable[[], T],
    second: Callable[[], T],
    min_pairs: int,
    seconds: float,
    warm_up: int = WARM_UP_STEPS,
) -> list[tuple[T, T]]:
    """Times of (first, second), run as ABBA so that drift and cache effects hit both alike.

    There are more than `min_pairs` while they fit in `seconds`.
    """
    for _ in range(warm_up):
        second()
        first()  # last, so that even in one ABBA each side follows itself once
    pairs: list[tuple[T, T]] = []
    start = perf_counter()
    while len(pairs) < min_pairs or (len(pairs) < MAX_PAIRS and perf_counter() - start < seconds):
        pairs.append((first(), second()))
        early = second()
        pairs.append((first(), early))
    return pairs


def median_with_interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The median, and the ends of its 95% confidence interval."""
    # Order statistics assume nothing about the noise, which is heavy-tailed on a busy machine.
    # They are counted here since `make bench-gpu` runs without SciPy.
    ordered, count = sorted(ratios), len(ratios)
    tails = accumulate(math.comb(count, below) for below in range(count))
    if not (rank := sum(40 * tail < 2**count for tail in tails)):  # 2.5% at each end
        return median(ordered), math.nan, math.nan
    return median(ordered), ordered[rank - 1], ordered[-rank]
