"""Budgets, the search over rates, and steps that are timed in pairs."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from regrad_bench.errors import UserError
from regrad_bench.execution.layouts import Layouts
from regrad_bench.measure import accuracy, timing
from regrad_bench.measure.accuracy import epochs_of, measure_accuracy, tuned_curve
from regrad_bench.measure.paired_steps import moments
from regrad_bench.measure.training import Variant, train
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import CurvePoint, Recipe, Record, Training
from regrad_bench.tasks.classification import ImageBatch, ImageWorkload
from regrad_bench.tasks.workload import Metric

RECIPE = Recipe(4, 0.1, (0, 1), budgets=(0.25, 0.5, 1), tune=(0.5, 2))


def made_up(validation_by_factor, asked):
    def trained(variant):
        asked.add(variant)
        validation = validation_by_factor[variant.rate_factor]
        curve = (CurvePoint(1, 1, validation),) if validation else ()
        test = 1 - (validation or 1)  # a choice by the test split would be the opposite
        return Training(variant.seed, test, not validation, curve, None, *variant[1:])

    return trained


@pytest.mark.parametrize(
    ("validation", "metric", "chosen"),
    [
        ({0.5: 0.6, 1: 0.7, 2: 0.8}, Metric(), 2),
        ({0.5: 0.6, 1: 0.7, 2: 0.8}, Metric("loss", False), 0.5),
        ({0.5: 0.8, 1: 0.7, 2: None}, Metric("loss", False), 1),
        ({0.5: 0.7, 1: 0.7, 2: 0.7}, Metric(), 1),
    ],
)
def test_the_rate_is_chosen_on_the_validation_split(validation, metric, chosen):
    scores = tuned_curve(RECIPE, metric, made_up(validation, asked := set()))
    curve = {(seed, budget, chosen) for seed in (0, 1) for budget in (0.25, 0.5, 1)}
    assert asked == curve | {(0, 0.5, factor) for factor in validation}
    assert [(each.seed, each.budget) for each in scores.trainings] == [(0, 1), (1, 1)]
    assert (len(scores.other_budgets), len(scores.other_rates)) == (4, 2)
    assert epochs_of(RECIPE) == 4 * sum(variant.budget for variant in asked)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("budget", "steps"), [(0.5, 18), (1.25, 45)])
def test_each_budget_has_its_own_decay(make_workload, optimizer, budget, steps):
    rates = []
    with register_optimizer_step_pre_hook(lambda it, *_: rates.append(it.param_groups[0]["lr"])):
        workload = make_workload(epochs=4, lr=0.01, optimizer=optimizer)
        training = train(workload, None, Variant(0, budget, rate_factor=2))
    assert training.steps == len(rates) == steps
    assert max(rates) == pytest.approx(0.02, rel=0.03)
    assert rates[-1] < 0.07 * max(rates) and rates[0] <= 0.5 * max(rates)


@pytest.mark.parametrize(
    ("given", "budgets"), [([0.5, 0.25], (0.25, 0.5, 1)), ([2], (0.5, 1, 2)), ([1], (1,))]
)
def test_a_curve_always_has_the_recipe_and_fewer_steps(make_jobs, given, budgets):
    assert make_jobs(budgets=given)[0].cell.recipe.budgets == budgets


@pytest.mark.parametrize("flags", [{"optimizer": "adam"}, {"rule": "prune"}])
def test_what_cannot_have_a_curve_is_refused(make_jobs, flags):
    with pytest.raises(UserError, match="udget"):
        make_jobs(budgets=[0.5], measure="accuracy", **flags)


def test_the_scores_by_example_are_those_of_the_test_split(make_workload):
    workload, models = make_workload(lr=0.002), []
    training = train(workload, models.append, Variant(0))
    images, labels = workload.data.test.batch(torch.arange(50))
    right = (models[0](images).argmax(1) == labels).tolist()
    assert list(training.examples.values) == right and 0 < sum(right) < 50
    assert training.test_accuracy == sum(right) / 50


@given(st.integers(1, 5000))
def test_moments_are_spread_over_a_training_and_do_not_overlap(count):
    starts = sorted(moments(count))
    assert bool(starts) == (count > 1) and all(1 <= start < count for start in starts)
    assert all(later - start >= 2 for start, later in pairwise(starts))
    if count > 100:
        assert sum(starts) / len(starts) == pytest.approx(count / 2, abs=2)


@pytest.fixture
def with_dropout(monkeypatch):
    def new_model(_):
        layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4)
        return nn.Sequential(*layers)

    monkeypatch.setattr(ImageWorkload, "new_model", new_model)


def test_timing_leaves_a_training_as_it_is(make_workload, with_dropout):
    timed, plain = (
        train(make_workload(epochs=4, budgets=budgets), lambda _: None, Variant(1))
        for budgets in ([0.5], [1])
    )
    assert timed.paired and replace(timed, paired=()) == plain


def test_a_pair_has_the_same_weights_and_batch(make_workload, monkeypatch):
    losses, ruled, loss_of = {True: [], False: []}, [], ImageBatch.loss_of

    def noted(batch, model):
        losses[model in ruled].append((loss := loss_of(batch, model)).item())
        return loss

    monkeypatch.setattr(ImageBatch, "loss_of", noted)
    training = train(make_workload(epochs=6, budgets=[0.5]), ruled.append, Variant(0))
    assert len(training.paired) == 6
    assert set(losses[False]) == {losses[True][pair.step - 1] for pair in training.paired}


def test_the_cost_follows_a_rule_that_changes_on_a_machine_that_slows(make_workload, monkeypatch):
    clock, ruled, steps, loss_of = [0.0], [], [], ImageBatch.loss_of

    def costly(batch, model):
        steps.append(model in ruled)
        cost = (0.2 + 0.6 * sum(steps) / 180) if model in ruled else 1
        clock[0] += cost * 1.01 ** len(steps)
        return loss_of(batch, model)

    monkeypatch.setattr(ImageBatch, "loss_of", costly)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    training = train(make_workload(epochs=20, lr=0.01, budgets=[0.5]), ruled.append, Variant(0))
    assert training.step_cost == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    ("budgets", "elsewhere", "again"), [([0.5], False, 0), ([0.5], True, 2), ([1], False, 3)]
)
def test_a_curve_takes_only_a_rules_trainings_that_were_timed_here(
    make_workload, environment, monkeypatch, budgets, elsewhere, again
):
    first, known = make_workload(budgets=budgets), Trainings()
    scores = measure_accuracy(first, lambda _: None, Trainings(), None)
    known.add_record(Record(first.cell, "ok", environment, accuracy=scores), elsewhere)
    monkeypatch.setattr(accuracy, "train", counted := Mock(wraps=train))
    rule = measure_accuracy(make_workload(budgets=[0.5]), lambda _: None, known, None).rule
    assert counted.call_count == again
    assert all(each.step_cost for each in (*rule.trainings, *rule.other_budgets))


def test_a_curve_takes_no_training_of_a_record_that_kept_no_steps(make_workload, environment):
    first, known = make_workload(rule="dense"), Trainings()
    scores = measure_accuracy(first, lambda _: None, Trainings(), None)
    older = tuple(replace(each, steps=0, examples=None) for each in scores.dense.trainings)
    side = replace(scores.dense, trainings=older)
    scores = replace(scores, dense=side, rule=side)
    known.add_record(Record(first.cell, "ok", environment, accuracy=scores))
    assert measure_accuracy(first, lambda _: None, known, None).dense.trainings == older
    dense = measure_accuracy(make_workload(budgets=[0.5]), lambda _: None, known, None).dense
    assert [each.steps for each in (*dense.other_budgets, *dense.trainings)] == [4, 9]


@pytest.mark.parametrize("flags", [{"budgets": [0.5]}, {"tune": [2]}])
def test_a_curve_or_a_search_asks_for_accuracy_unless_the_measures_are_named(make_jobs, flags):
    assert make_jobs(**flags)[0].measures == {"speed", "memory", "accuracy"}
    assert make_jobs(**flags, measure="speed")[0].measures == {"speed"}


@pytest.mark.parametrize(
    ("flags", "timed"),
    [({"budgets": [0.5]}, True), ({}, False), ({"budgets": [0.5], "rule": "dense"}, False)],
)
def test_a_time_to_accuracy_is_against_dense_in_its_faster_layout(make_jobs, flags, timed):
    jobs = make_jobs(measure="accuracy", **flags)
    assert Layouts(jobs, [], None).needs_timing(jobs[0]) == timed
