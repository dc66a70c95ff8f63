"""`regrad compare` on folders of repeated runs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from regrad_bench.compare import Verdict, compare_runs, noise
from regrad_bench.compare.repeats import doubts, pool
from regrad_bench.records import Speedup, append_record


def at(speed, speedup):
    return replace(speed, step=Speedup(speedup, 0.99 * speedup, 1.01 * speedup))


@pytest.fixture
def runs(make_record):
    record = make_record()
    return lambda *speedups: [[replace(record, speed=at(record.speed, s))] for s in speedups]


def verdicts(a, b):
    return [(c.verdict, c.measure) for c in compare_runs(pool(a), pool(b), 0.05).changes]


@pytest.mark.parametrize("a", [[1.3], [1.3, 1.2, 1.35, 1.28]])
def test_runs_are_the_samples_of_students_test(runs, a):
    b = [1.1, 1.22, 1.15, 1.2, 1.18, 1.12, 1.25]
    sides = ([record.speed for (record,) in runs(*side)] for side in (a, b))
    error = noise.speed_error(*sides, "step", drift=1)
    gain = np.log(b).mean() - np.log(a).mean()
    assert error.p(gain) == pytest.approx(stats.ttest_ind(np.log(a), np.log(b)).pvalue)


def test_the_speed_up_shown_is_the_geometric_mean_with_its_interval(runs):
    step = pool(runs(1, 2, 4))[0].speed.step
    low, high = np.exp(stats.ttest_1samp(np.log([1, 2, 4]), 0).confidence_interval())
    assert (step.median, step.low, step.high) == pytest.approx((2, low, high))


def test_repeats_show_that_a_lone_run_only_drifted(runs):
    before, after = runs(1.34, 1.23, 1.27, 1.28, 1.25), runs(1.22, 1.3, 1.26, 1.29, 1.24)
    assert verdicts(before[:1], after[:1]) == [(Verdict.WORSE, "step speed-up")]
    assert verdicts(before, after) == []
    assert verdicts(before, runs(1.14, 1.2, 1.12, 1.2, 1.16)) == [(Verdict.WORSE, "step speed-up")]


@pytest.mark.parametrize("repeats", [(1, 2), (2, 2), (3, 3)])
def test_a_few_repeats_find_what_one_run_finds(runs, repeats):
    before, after = runs(1.3, 1.32, 1.28)[: repeats[0]], runs(1.18, 1.2, 1.16)[: repeats[1]]
    assert verdicts(before, after) == [(Verdict.WORSE, "step speed-up")]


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
    for b in tmp_path / "b", tmp_path / "b" / "0":
        result = regrad_command("compare", tmp_path / "a", b)
        assert result.exit_code == 1
        assert "1.50× (1.45–1.55)" in result.output
        assert "A is 3 runs" in result.output
        assert "time +11.1%" in result.output
    overlapping = regrad_command("compare", tmp_path / "a", tmp_path / "a" / "1")
    assert (overlapping.exit_code, "part of both" in overlapping.output) == (2, True)
