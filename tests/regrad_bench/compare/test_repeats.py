"""`regrad compare` on folders of repeated runs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks import compare_rates
from regrad_bench.compare import Verdict, compare_runs
from regrad_bench.compare.repeats import doubts, pool
from regrad_bench.records import Speedup, append_record


def at(speed, speedup):
    return replace(speed, step=Speedup(speedup, 0.99 * speedup, 1.01 * speedup))


@pytest.fixture
def runs(make_record):
    record = make_record(measures=["speed", "memory"])
    return lambda *speedups: [[replace(record, speed=at(record.speed, s))] for s in speedups]


def verdicts(a, b):
    return [(c.verdict, c.measure) for c in compare_runs(pool(a), pool(b), 0.05).changes]


@pytest.mark.parametrize(("t", "verdict"), [(2.75, Verdict.UNCLEAR), (2.76, Verdict.WORSE)])
def test_five_runs_a_side_are_judged_at_students_critical_value(runs, t, verdict):
    """2.752, for eight degrees of freedom and two tests. The standard error here is 0.03."""
    logs = 0.03 * np.arange(5)
    before, after = runs(*np.exp(logs)), runs(*np.exp(logs - 0.03 * t))
    assert verdicts(before, after) == [(verdict, "step speed-up")]


@pytest.mark.parametrize(
    ("factor", "spread", "wanted"),
    [
        (1 / 1.1, 0.01, ["worse"]),
        (1.1, 0.01, ["better"]),
        (1 / 1.04, 0, []),  # certain, but within the tolerance
        (1 / 1.1, 0.2, ["unclear"]),
        (1, 0.2, ["unclear"]),  # no difference, yet no proof of that
    ],
)
def test_a_change_is_past_both_the_tolerance_and_the_noise(runs, factor, spread, wanted):
    speedups = 1.5 + spread * np.array([-1, 0, 1])
    found = verdicts(runs(*speedups), runs(*factor * speedups))
    assert found == [(verdict, "step speed-up") for verdict in wanted]


def test_what_would_count_alone_does_not_as_one_cell_in_fifty(make_record):
    def side(first, cells):
        records = [make_record(batch=n, measures=["speed"]) for n in range(cells)]
        means = [first] + [1.5] * (cells - 1)
        return [
            [replace(r, speed=at(r.speed, m + off)) for r, m in zip(records, means, strict=True)]
            for off in (-0.03, 0, 0.03)
        ]

    assert verdicts(side(1.5, 1), side(1.4, 1)) == [(Verdict.WORSE, "step speed-up")]
    assert verdicts(side(1.5, 50), side(1.4, 50)) == [(Verdict.UNCLEAR, "step speed-up")]


@pytest.mark.parametrize("repeats", [1, 3, 5])
def test_the_calibrations_runs_of_the_same_code_seldom_fail(repeats):
    for clean, slow in compare_rates.calibration_runs():
        assert compare_rates.replayed(clean, slow, repeats, trials=100)[0] <= 0.05


def test_a_simulated_grid_of_the_same_code_seldom_fails_and_a_slowed_one_does():
    assert compare_rates.simulated(cells=6, repeats=5, slowed=0, trials=60) <= 0.05
    assert compare_rates.simulated(cells=6, repeats=5, slowed=6, trials=10) >= 0.9


def test_the_speed_up_shown_is_the_geometric_mean_with_its_interval(runs):
    step = pool(runs(1, 2, 4))[0].speed.step
    low, high = np.exp(stats.ttest_1samp(np.log([1, 2, 4]), 0).confidence_interval())
    assert (step.median, step.low, step.high) == pytest.approx((2, low, high))


def test_repeats_show_that_a_lone_run_only_drifted(runs):
    before, after = runs(1.34, 1.23, 1.27, 1.28, 1.25), runs(1.22, 1.3, 1.26, 1.29, 1.24)
    assert verdicts(before[:1], after[:1]) == [(Verdict.UNCLEAR, "step speed-up")]
    assert verdicts(before, after) == []
    assert verdicts(before, runs(1.14, 1.2, 1.12, 1.2, 1.16)) == [(Verdict.WORSE, "step speed-up")]


@pytest.mark.parametrize(
    ("a", "b", "verdict"), [(1, 3, "unclear"), (3, 1, "unclear"), (2, 2, "worse"), (3, 3, "worse")]
)
def test_both_sides_need_repeats(runs, a, b, verdict):
    before, after = runs(1.3, 1.32, 1.28)[:a], runs(1.18, 1.2, 1.16)[:b]
    assert verdicts(before, after) == [(verdict, "step speed-up")]


def test_a_few_repeats_that_scatter_prove_nothing(runs):
    assert verdicts(runs(1.4, 1.2), runs(1.1, 1.3)) == [(Verdict.UNCLEAR, "step speed-up")]


def test_an_error_in_one_repeat_hides_no_slowdown_and_is_told_of(runs):
    before = runs(1.3, 1.3, 1.3)
    before[0] = [replace(before[0][0], status="error", speed=None)]
    assert verdicts(before, runs(1, 1)) == [(Verdict.WORSE, "step speed-up")]
    assert [doubt[:30] for doubt in doubts(before)] == ["1 of 1 cells ended in an error"]


def test_repeats_from_other_code_are_told_of(runs):
    (first,), (second,) = alike = runs(1.3, 1.2)
    second = replace(second, environment=replace(second.environment, commit="other"))
    assert not list(doubts(alike))
    assert list(doubts([[first], [second]])) == ["the runs differ in commit, which counts as noise"]


def test_one_wrong_repeat_is_not_outvoted(runs):
    after = runs(1.3, 1.3, 1.3)
    after[1] = [replace(after[1][0], status="wrong", speed=None)]
    assert verdicts(runs(1.3, 1.3), after) == [(Verdict.WORSE, "status")]


def test_a_cell_or_measure_that_one_repeat_lacks_comes_from_the_others(runs, make_record):
    (first,), (second,) = runs(1.3, 1.2)
    bare, other = replace(first, speed=None, memory=None), make_record(batch=8)
    assert pool([[bare], [second, other]]) == [second, other]


def test_a_lone_run_is_left_as_it_is(runs, make_pruned):
    (first,), (second,) = runs(1.3, 1.2)
    assert pool([run := [first, second, make_pruned()]]) == run


def test_each_round_of_pruning_is_pooled(make_pruned):
    def run(speedup):
        record = make_pruned()
        rounds = tuple(replace(r, speed=at(r.speed, speedup)) for r in record.pruning.rounds)
        return [replace(record, pruning=replace(record.pruning, rounds=rounds))]

    (pooled,) = pool([run(1), run(4)])
    assert {round(each.speed.step.median, 6) for each in pooled.pruning.rounds} == {2}


def test_the_command_takes_folders_of_runs_or_one_run(regrad_command, runs, tmp_path):
    for side, speedups in {"a": (1.5, 1.52, 1.48), "b": (1.35, 1.37, 1.33)}.items():
        for number, (record,) in enumerate(runs(*speedups)):
            (folder := tmp_path / side / str(number)).mkdir(parents=True)
            append_record(folder, record)
    for b, code in (tmp_path / "b", 1), (tmp_path / "b" / "0", 0):
        result = regrad_command("compare", tmp_path / "a", b)
        assert result.exit_code == code
        assert "1.50× (1.45–1.55)" in result.output
        assert "A is 3 runs" in result.output
        assert "time +11.1%" in result.output
    tolerant = regrad_command("compare", tmp_path / "a", tmp_path / "b", "--tolerance", 15)
    assert (tolerant.exit_code, "no change" in tolerant.output) == (0, True)
    overlapping = regrad_command("compare", tmp_path / "a", tmp_path / "a" / "1")
    assert (overlapping.exit_code, "part of both" in overlapping.output) == (2, True)
