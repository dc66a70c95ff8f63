import math

import numpy as np
import pytest
import torch

import regrad
from regrad_bench.measure.accuracy import measure_accuracy
from regrad_bench.measure.training import Variant, evaluate, train
from regrad_bench.measure.trainings import Trainings


def test_training_learns_and_draws_its_curve(make_workload):
    training = train(make_workload(epochs=2), None, Variant(0))
    assert training.test_accuracy > 0.9
    assert [point.epoch for point in training.curve] == pytest.approx(np.arange(1, 7) / 3)
    assert training.curve[-1].train_loss < training.curve[0].train_loss / 2


def test_a_random_rule_sees_the_same_weights_and_batches_as_its_baseline(make_workload):
    def draw(*_):
        torch.rand(1)

    workload = make_workload(epochs=2, seeds=2)
    accuracy = measure_accuracy(
        workload, lambda model: model.register_forward_hook(draw), Trainings(), None
    )
    assert accuracy.rule == accuracy.dense
    assert accuracy.dense.trainings[0].curve != accuracy.dense.trainings[1].curve


def test_only_a_rule_that_drops_something_changes_training(make_workload):
    def losses(rule):
        attach = rule and (lambda model: regrad.apply(model, rule, "fc1", "hooks"))
        return [point.train_loss for point in train(make_workload(), attach, Variant(0)).curve]

    dense = pytest.approx(losses(None), rel=1e-4)
    assert losses(regrad.TopK(keep=1.0)) == dense
    assert losses(regrad.TopK(k=1)) != dense


@pytest.mark.parametrize("seeds", [1, 3])
def test_scores_are_the_mean_and_sample_deviation(make_workload, seeds):
    scores = measure_accuracy(
        make_workload(seeds=seeds, lr=1e-3), lambda _: None, Trainings(), None
    ).rule
    accuracies = np.array([training.test_accuracy for training in scores.trainings])
    assert len(set(accuracies)) == seeds
    assert scores.mean == pytest.approx(accuracies.mean())
    assert scores.std == (pytest.approx(accuracies.std(ddof=1)) if seeds > 1 else None)


def test_divergence_is_a_result(make_workload):
    training = train(make_workload(lr=1e20), None, Variant(0))
    assert (training.diverged, training.test_accuracy) == (True, 0.0)


def test_evaluation_covers_the_whole_split_in_eval_mode(make_workload):
    workload = make_workload(model="small_cnn", batch=16)
    model, test = workload.model(), workload.data.test
    images, labels = test.batch(torch.arange(len(test)))
    expected = (workload.model().eval()(images).argmax(1) == labels).double().mean().item()
    assert evaluate(workload, model, test).mean().item() == pytest.approx(expected)
    assert model.training
    assert model.bn1.num_batches_tracked == 0


def test_nan_predictions_score_nothing(make_workload):
    workload = make_workload()
    model = workload.model()
    model.fc3.bias.data.fill_(math.nan)
    assert not evaluate(workload, model, workload.data.test).any()
