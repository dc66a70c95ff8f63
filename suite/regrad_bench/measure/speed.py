"""Wall-clock time of a training step, in interleaved pairs."""

from collections.abc import Callable, Sequence
from statistics import median

from regrad_bench.measure.timing import Stopwatch, median_with_interval, time_pairs
from regrad_bench.measure.workload import Attach, Workload
from regrad_bench.records import Speed, Speedup, StepTimes

MIN_PAIRS = 10  # from nine on, the interval leaves out the most extreme pair at each end
SECONDS = 3.0  # quick steps get more pairs, until this is spent
WIDEST = 1.05  # high over low: two runs with such intervals show a 10% change among many cells
LAYOUT_SECONDS = 1.0

TimedStep = Callable[[], StepTimes]


def measure_speed(workload: Workload, attach: Attach) -> Speed:
    dense, rule = timed_step(workload), timed_step(workload, attach)
    return summarise(time_pairs(dense, rule, MIN_PAIRS, SECONDS, _precise))


def _precise(pairs: Sequence[tuple[StepTimes, StepTimes]]) -> bool:
    step = _speedup([dense.total / rule.total for dense, rule in pairs])
    return step.high < WIDEST * step.low


def timed_step(workload: Workload, attach: Attach | None = None) -> TimedStep:
    """A function that takes one training step and returns its times."""
    model, batch = workload.model(attach), workload.first_batch()
    # At a rate of 0 the optimizer does all its work, yet the weights cannot drift towards NaN or
    # denormals, whose arithmetic runs at another speed.
    optimizer = workload.optimizer(model, lr=0.0)
    device = batch.images.device

    def step() -> StepTimes:
        watch = Stopwatch(device)
        loss = batch.loss(model(batch.images))
        watch.lap()
        loss.backward()
        watch.lap()
        optimizer.step()
        optimizer.zero_grad()
        watch.lap()
        return StepTimes(*watch.seconds())

    return step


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
    return Speedup(*median_with_interval(ratios))


def _medians(steps: Sequence[StepTimes]) -> StepTimes:
    return StepTimes(
        median(step.forward for step in steps),
        median(step.backward for step in steps),
        median(step.optimizer for step in steps),
    )
