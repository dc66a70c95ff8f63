from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from regrad_bench.records import ExampleScores, Training
from regrad_bench.report.stats.change import score_change
from regrad_bench.report.stats.noise import student_quantile
from simulated_curves import World, simulate


def seeds(scores, first=0):
    return tuple(Training(seed, score, False, ()) for seed, score in enumerate(scores, first))


def by_example(scores):
    return (Training(0, float(np.mean(scores)), False, (), examples=ExampleScores.of(scores)),)


@pytest.mark.parametrize("degrees", [1, 1.3, 2, 5.5, 30, 1000])
def test_students_quantile_is_scipys(degrees):
    assert student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-4)


def test_without_examples_it_is_the_paired_t_interval_or_with_other_seeds_welchs():
    old, new = [0.70, 0.74, 0.71], [0.72, 0.75, 0.74]
    paired = score_change(seeds(old), seeds(new)[::-1])
    expected = stats.ttest_rel(new, old).confidence_interval()
    assert (paired.low, paired.high) == pytest.approx(expected, abs=1e-5)
    assert (paired.over_seeds, paired.test_size) == (True, None)
    apart = score_change(seeds(old), seeds(new[:2], first=3))
    expected = stats.ttest_ind(new[:2], old, equal_var=False).confidence_interval()
    assert (apart.low, apart.high) == pytest.approx(expected, abs=1e-5)


def test_with_one_seed_it_is_the_interval_of_resampling_the_examples():
    generator = np.random.default_rng(0)
    old = generator.random(500) < 0.7
    new = old ^ (generator.random(500) < 0.1)
    change = score_change(by_example(old), by_example(new))
    resampled = stats.bootstrap([1.0 * new - old], np.mean, random_state=generator)
    assert (change.low, change.high) == pytest.approx(resampled.confidence_interval, abs=0.003)
    assert (change.over_seeds, change.test_size) == (False, 500)


def test_examples_that_cannot_be_paired_are_not_counted():
    for other in ([0, 1, 1], [0, float("inf")]):
        after = (replace(by_example(other)[0], test_accuracy=0.5),)
        change = score_change(by_example([0, 1]), after)
        assert (change.low, change.test_size) == (None, None)


def test_a_diverged_seed_counts_with_its_score_of_zero():
    dense, rule = simulate(World(budgets=(1,)), np.random.default_rng(0))
    change = score_change(dense, (*rule[:2], Training(2, 0.0, True, ())))
    assert change.mean == pytest.approx(-0.25, abs=0.02)
    assert change.low < -0.5 < 0 < change.high and change.test_size == 2000


def test_the_interval_covers_no_change_on_three_hundred_examples():
    generator, world = np.random.default_rng(0), World(examples=300, budgets=(1,))
    changes = [score_change(*simulate(world, generator)) for _ in range(100)]
    assert sum(each.low <= 0 <= each.high for each in changes) >= 90
    assert np.median([each.high - each.low for each in changes]) < 8 * np.std(
        [each.mean for each in changes]
    )
