import math
import weakref
from itertools import chain, cycle, repeat
from unittest.mock import Mock

import pytest
import torch
from scipy.stats import quantile_test
from torch.optim.optimizer import register_optimizer_step_post_hook

import regrad
from regrad.rules import weight_ranking
from regrad_bench.measure import speed, timing
from regrad_bench.records import Speedup, StepTimes


class Clock:
    """Time that passes only when a test says so."""

    now = 0.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (speed, timing):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    return clock


def test_pairs_alternate_after_a_warm_up_that_is_not_counted():
    ticks = iter(range(100))
    pairs = timing.time_pairs(lambda: ("a", next(ticks)), lambda: ("b", next(ticks)), 4, seconds=0)
    assert pairs == [
        (("a", 4), ("b", 5)),
        (("a", 7), ("b", 6)),
        (("a", 8), ("b", 9)),
        (("a", 11), ("b", 10)),
    ]


@pytest.mark.parametrize(("seconds", "pairs"), [(5, 10), (1, 20), (0, timing.MAX_PAIRS)])
def test_quick_steps_get_more_pairs(clock, seconds, pairs):
    def step():
        clock.spend(seconds)

    assert len(timing.time_pairs(step, step, min_pairs=10, seconds=40)) == pairs


@pytest.fixture
def measure(clock, monkeypatch):
    """Steps of a quarter of a second, where each build's rule gets the times of `backward()`."""

    def measure(backward, trials=None):
        def timed_step(_, attach=None):
            times = cycle(backward() if attach else [1])
            return lambda: clock.spend(0.25) or StepTimes(0, next(times), 0)

        monkeypatch.setattr(speed, "timed_step", timed_step)
        return speed.measure_speed(Mock(cell=Mock(trials=trials)), attach=Mock())

    return measure


def test_a_quiet_cell_gets_the_fewest_builds(measure):
    result = measure(lambda: [0.5])
    assert (result.step, result.builds, result.pairs) == (Speedup(2, 2, 2), 6, 12)


def test_what_differs_between_builds_is_in_the_interval_and_gets_more_of_them(measure):
    offsets = cycle([0.8, 1, 1.25])
    result = measure(lambda: [next(offsets)])
    assert result.step == Speedup(1, 0.8, 1.25)
    assert result.builds == 13  # 2 s for the first and 1.5 s for each other, until 20 s


@pytest.mark.parametrize("trials", [1, 3, 6, 20])
@pytest.mark.parametrize("offsets", [[1], [0.8, 1, 1.25]], ids=["quiet", "noisy"])
def test_a_cell_with_trials_gets_exactly_those(measure, offsets, trials):
    offsets = cycle(offsets)
    result = measure(lambda: [next(offsets)], trials)
    assert result.builds == trials
    assert math.isnan(result.step.low) == (trials < 6)


def test_builds_stop_once_the_interval_leaves_out_an_odd_one(measure):
    offsets = chain([2], repeat(1))
    result = measure(lambda: [next(offsets)])
    assert (result.step, result.builds) == (Speedup(1, 1, 1), 9)


def test_each_build_has_new_models_and_the_last_are_gone(make_workload, few_pairs):
    models, alive = [], []

    def attach(model):
        alive.append(sum(each() is not None for each in models))
        models.append(weakref.ref(model))
        regrad.apply(model, regrad.TopK(k=2), method="hooks")

    speed.measure_speed(make_workload(), attach)
    assert alive == [0] * speed.MIN_TRIALS


def test_speed_ups_are_medians_over_builds_with_the_sign_test_interval():
    backward = [3, 9, 1, 6, 1000, 5, 2, 8, 4, 7]
    result = speed.summarise(
        [[(StepTimes(2, t, 1), StepTimes(2, 1, 1)) for t in (b, 0, 2000)] for b in backward]
    )
    # Of ten, the 2nd to the 9th cover the median with 1 − 22/1024; the 3rd to the 8th, with 89%.
    assert result.backward == Speedup(5.5, 2, 9)
    assert result.step == Speedup(8.5 / 4, 5 / 4, 12 / 4)
    assert (result.dense, result.rule) == (StepTimes(2, 5.5, 1), StepTimes(2, 1, 1))
    assert (result.builds, result.pairs) == (10, 30)


def test_each_part_of_a_step_gets_its_own_time(clock, make_workload):
    def attach(model):
        model.register_forward_hook(lambda *_: clock.spend(1))
        model.fc1.weight.register_hook(lambda _: clock.spend(20))

    step = speed.timed_step(make_workload(), attach)
    with register_optimizer_step_post_hook(lambda *_: clock.spend(300)):
        assert step() == StepTimes(forward=1, backward=20, optimizer=300)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_timing_leaves_the_weights_where_they_are(make_workload, optimizer):
    workload, models = make_workload(optimizer=optimizer), []
    step = speed.timed_step(workload, models.append)
    for _ in range(4):
        step()
    (model,) = models
    torch.testing.assert_close(model.state_dict(), workload.model().state_dict(), rtol=0, atol=0)


def test_pruned_weights_are_ranked_in_every_step_as_in_training(make_workload, monkeypatch):
    monkeypatch.setattr(weight_ranking, "smallest", ranking := Mock(wraps=weight_ranking.smallest))
    step = speed.timed_step(make_workload(), lambda m: regrad.apply(m, regrad.PrunedWeights(0.5)))
    step()
    ranking.reset_mock()
    for _ in range(3):
        step()
    assert ranking.call_count == 3


def test_the_rule_is_on_one_side_only(make_workload, clock, few_pairs, monkeypatch):
    def slow_down(model):
        model.fc1.weight.register_hook(lambda _: clock.spend(3))

    monkeypatch.setattr(timing, "perf_counter", lambda: clock.spend(1) or clock.now)
    assert speed.measure_speed(make_workload(), slow_down).backward == Speedup(0.25, 0.25, 0.25)


def test_the_clock_waits_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize := Mock())
    for device in ("cpu", "mps"):
        timing.Stopwatch(torch.device(device))
    synchronize.assert_called_once_with(torch.device("mps"))


def test_on_a_gpu_laps_are_events_and_only_the_ends_wait(monkeypatch):
    log, milliseconds = [], iter([5, 7, 47])

    class Event:
        def __init__(self, enable_timing):
            self.at = next(milliseconds) if enable_timing else None

        def record(self, stream):
            log.append(stream)

        def synchronize(self):
            log.append(f"wait for {self.at}")

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", "stream of {}".format)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append(f"wait for {device}"))
    watch = timing.Stopwatch(torch.device("cuda:1"))
    watch.lap()
    watch.lap()
    assert watch.seconds() == [0.002, 0.04]
    assert log == ["wait for cuda:1", *["stream of cuda:1"] * 3, "wait for 47"]


def test_the_interval_of_a_median_is_scipys():
    for count in range(1, 130):
        ratios = torch.rand(count).tolist()
        wanted = quantile_test(ratios, p=0.5).confidence_interval(0.95)
        assert timing.median_with_interval(ratios)[1:] == pytest.approx(tuple(wanted), nan_ok=True)
