"""Wall-clock time of a training step, in interleaved pairs, on models built again and again.

Where a model's tensors land in memory moves its time by a few percent, for as long as it lives.
More pairs on one model never show that, so the unit of the statistics is a trial.
"""

import gc
from collections.abc import Callable, Sequence
from itertools import cycle
from operator import attrgetter
from statistics import median
from time import perf_counter

from torch import nn

from regrad_bench.core.progress import note_progress
from regrad_bench.measure.cuda_graphs import as_graphs
from regrad_bench.measure.garbage import quick_collections
from regrad_bench.measure.timing import WARM_UP_STEPS, Stopwatch, median_with_interval, time_pairs
from regrad_bench.records import MIN_TRIALS, Speed, Speedup, StepTimes
from regrad_bench.tasks.workload import Attach, Workload

MIN_PAIRS = 2  # of a trial; quick steps get more, until `TRIAL_SECONDS` are spent
TRIAL_SECONDS = 0.4
TRIAL_STEPS = 2 * (MIN_PAIRS + 1)  # of both sides, with one to warm up
MOST_SECONDS = 20.0  # after which a noisy cell gets no further trial
WIDEST = 1.04  # high over low: two runs with such intervals show a 10% change among many cells

TimedStep = Callable[[], StepTimes]
Trial = Sequence[tuple[StepTimes, StepTimes]]
"""The pairs of steps of two new models."""


def measure_speed(workload: Workload, attach: Attach) -> Speed:
    """A cell may fix the number of trials. Below `MIN_TRIALS`, the intervals are NaN."""
    count = workload.cell.trials

    def finished(trials: Sequence[Trial], seconds: float) -> bool:
        note_progress(f"timing: trial {len(trials)} of {count or f'at least {MIN_TRIALS}'}")
        if count:
            return len(trials) == count
        step = summarise(trials).step
        precise = step.high < WIDEST * step.low
        return len(trials) >= MIN_TRIALS and (precise or seconds >= MOST_SECONDS)

    return compare_steps(lambda: (timed_step(workload), timed_step(workload, attach)), finished)


def compare_steps(
    build: Callable[[], tuple[TimedStep, TimedStep]],
    finished: Callable[[Sequence[Trial], float], bool],
) -> Speed:
    """The second step's speed against the first's. `finished` gets the trials and their seconds."""
    trials: list[Trial] = []
    start = perf_counter()
    with quick_collections():
        while not (trials and finished(trials, perf_counter() - start)):
            warm_up = 1 if trials else WARM_UP_STEPS
            trials.append(time_pairs(*build(), MIN_PAIRS, TRIAL_SECONDS, warm_up))
            gc.collect()  # a model with a rule is in a cycle, and two may not fit in memory
    return summarise(trials)


def timed_step(workload: Workload, attach: Attach | None = None) -> TimedStep:
    return timed_step_of(workload.model(attach), workload)


def timed_step_of(model: nn.Module, workload: Workload) -> TimedStep:
    """A function that takes one training step and returns its times."""
    batch = workload.first_batch()
    # At a rate of 0 the optimizer does all its work, yet the weights cannot drift towards NaN or
    # denormals, whose arithmetic runs at another speed.
    optimizer = workload.optimizer(model, rate_factor=0)
    factors, losses = cycle([2, 0.5]), []

    def forward() -> None:
        losses.append(batch.loss_of(model))

    def backward() -> None:
        losses.pop().backward()

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    device, parts = batch.device, [forward, backward, update]
    if workload.cell.launch == "graph":
        parts = as_graphs(parts, device)

    def step() -> StepTimes:
        watch = Stopwatch(device)
        for part in parts:
            part()
            watch.lap()
        times = StepTimes(*watch.seconds())
        _move_weights(model, next(factors))
        return times

    return step


def _move_weights(model: nn.Module, factor: float) -> None:
    """One entry of each, so that what a rule derives from them is redone, as in training."""
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim > 1 and weight.numel():
            weight.detach()[(0,) * weight.ndim].mul_(factor)


def summarise(trials: Sequence[Trial]) -> Speed:
    """Speed-ups and median times from each trial's pairs of (dense, rule)."""
    pairs = [pair for trial in trials for pair in trial]
    return Speed(
        backward=_speedup(trials, attrgetter("backward")),
        step=_speedup(trials, attrgetter("total")),
        dense=_medians([dense for dense, _ in pairs]),
        rule=_medians([rule for _, rule in pairs]),
        pairs=len(pairs),
        builds=len(trials),  # the stored format's word for trials
    )


def _speedup(trials: Sequence[Trial], time: Callable[[StepTimes], float]) -> Speedup:
    ratios = [median(time(dense) / time(rule) for dense, rule in trial) for trial in trials]
    return Speedup(*median_with_interval(ratios))


def _medians(steps: Sequence[StepTimes]) -> StepTimes:
    return StepTimes(
        median(step.forward for step in steps),
        median(step.backward for step in steps),
        median(step.optimizer for step in steps),
    )
