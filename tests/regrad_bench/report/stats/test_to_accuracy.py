from dataclasses import replace
from math import inf

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

from made_up_records import build_budgeted, exact_curve
from regrad_bench.records import PairedStep, RuleSpec
from regrad_bench.report.stats.curves import monotone
from regrad_bench.report.stats.to_accuracy import speedup_of, speedup_to_accuracy
from simulated_curves import RULES, World, simulate

DENSE = exact_curve([0.6, 0.7, 0.8])


def diverging(trainings, *budgets):
    lost = {"diverged": True, "test_accuracy": 0.0, "examples": None}
    return tuple(
        replace(t, **lost) if t.seed == 0 and t.budget in budgets else t for t in trainings
    )


@pytest.mark.parametrize(("number", "rule"), list(enumerate(RULES.values())), ids=RULES)
def test_the_interval_covers_the_truth_nine_times_in_ten_and_is_not_much_too_wide(number, rule):
    generator, (cost, learns) = np.random.default_rng(number), rule
    found = [
        speedup_to_accuracy(*simulate(World.random(generator), generator, cost, learns))
        for _ in range(100)
    ]
    assert sum(each.low <= learns / cost <= each.high for each in found) >= 90
    assert np.median([each.value for each in found]) == pytest.approx(learns / cost, rel=0.06)
    assert np.median([each.low / each.high for each in found]) > 1 / 1.85


def test_dense_against_dense_with_other_seeds_covers_one():
    generator = np.random.default_rng(0)
    sides = [simulate(World(), generator, cost=None, rule_seeds=(3, 4, 5)) for _ in range(40)]
    found = [speedup_to_accuracy(*each) for each in sides]
    assert sum(0 < each.low <= 1 <= each.high < inf for each in found) >= 36


def test_a_curve_is_made_monotone_as_scipy_does_it():
    scores = np.random.default_rng(0).random((50, 6))
    np.testing.assert_allclose(monotone(scores), [isotonic_regression(row).x for row in scores])


@pytest.mark.parametrize(
    ("dense", "rule", "value", "score", "bound"),
    [
        ([0.6, 0.7, 0.8], [0.6, 0.7, 0.8], 2, 0.8, None),
        ([0.6, 0.7, 0.8], [0.65, 0.75, 0.85], 2**1.5, 0.8, None),
        ([0.6, 0.7, 0.8], [0.55, 0.65, 0.75], 2**0.5, 0.75, None),
        ([0.6, 0.8, 0.8], [0.6, 0.7, 0.8], 1, 0.8, None),  # dense needs only half its steps
        ([0.6, 0.81, 0.79], [0.6, 0.7, 0.8], 1, 0.8, None),
        ([0.6, 0.7, 0.8], [0.85, 0.9, 0.95], 8, 0.8, "at least"),
        ([0.6, 0.7, 0.8], [0.3, 0.4, 0.5], 0.5, 0.5, "at most"),
        ([0.8, 0.8, 0.8], [0.6, 0.7, 0.8], 0.5, 0.8, "at most"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_it_is_read_between_budgets_and_never_beyond_them(dense, rule, value, score, bound, sign):
    sides = exact_curve([sign * s for s in dense]), exact_curve([sign * s for s in rule], cost=0.5)
    found = speedup_to_accuracy(*sides, higher_is_better=sign > 0)
    assert (found.value, sign * found.score, found.bound) == pytest.approx((value, score, bound))
    assert (found.high == inf, found.low == 0) == (bound == "at least", bound == "at most")
    if rule[-1] < 0.8:
        assert sign * found.shortfall.mean == pytest.approx(rule[-1] - 0.8)
    else:
        assert found.shortfall is None


def test_a_budget_above_one_lets_a_rule_catch_up_and_does_not_raise_the_target():
    budgets = 0.5, 1, 2
    dense, rule = (
        exact_curve([0.7, 0.8, 0.9], None, budgets),
        exact_curve([0.6, 0.7, 0.8], 0.4, budgets),
    )
    found = speedup_to_accuracy(dense, rule)
    assert (found.value, found.score, found.shortfall) == pytest.approx((1.25, 0.8, None))


def test_two_flat_curves_give_no_speedup():
    found = speedup_to_accuracy(exact_curve([0.9] * 3), exact_curve([0.9] * 3, cost=0.5))
    assert found.value is None and "smaller budget" in found.problem


def test_a_budget_that_diverged_is_left_out_of_its_curve():
    rule = exact_curve([0.6, 0.7, 0.8], cost=0.5)
    found = speedup_to_accuracy(DENSE, diverging(rule, 1))
    assert (found.value, found.score, found.diverged) == pytest.approx((2, 0.7, 1))
    assert speedup_to_accuracy(diverging(DENSE, 0.5), rule).value == pytest.approx(2)
    assert "dense diverged" in speedup_to_accuracy(diverging(DENSE, 1), rule).problem
    assert "every budget" in speedup_to_accuracy(DENSE, diverging(rule, 0.25, 0.5, 1)).problem


def test_one_seed_gives_a_value_and_no_interval():
    found = speedup_to_accuracy(*(exact_curve([0.6, 0.7, 0.8], c, seeds=[0]) for c in (None, 0.5)))
    assert (found.value, found.low, found.high) == pytest.approx((2, None, None))


def test_noise_in_the_cost_alone_gives_students_interval_of_it():
    costs = 0.5 * np.exp([-0.1, 0, 0.1])
    rule = tuple(
        replace(each, paired=(PairedStep(1, 1, float(costs[each.seed])),) * 2)
        for each in exact_curve([0.6, 0.7, 0.8], spread=0)
    )
    found = speedup_to_accuracy(exact_curve([0.6, 0.7, 0.8], spread=0), rule)
    reach = 4.303 * 0.1 / 3**0.5
    assert np.log([found.low / 2, found.high / 2]) == pytest.approx([-reach, reach], rel=0.06)


def test_the_interval_is_seeded():
    sides = simulate(World(), np.random.default_rng(0), cost=0.5)
    assert speedup_to_accuracy(*sides) == speedup_to_accuracy.__wrapped__(*sides)


def test_only_a_timed_rule_with_several_budgets_has_one(make_record):
    assert speedup_of(make_record()) is None
    assert speedup_of(build_budgeted(DENSE, DENSE, rule=RuleSpec("dense", {}))) is None
    assert "not timed" in speedup_of(build_budgeted(DENSE, DENSE)).problem
