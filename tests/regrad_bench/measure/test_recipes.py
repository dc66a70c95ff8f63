import pytest
import torch
from torch import nn

import regrad
from regrad_bench.data.augment import shift_and_flip
from regrad_bench.errors import UserError
from regrad_bench.measure import training
from regrad_bench.models import build_model
from regrad_bench.records import Recipe
from regrad_bench.tasks.optimizers import OPTIMIZERS, build_optimizer
from regrad_bench.treatments.catalog import build_rule, parse_rule
from regrad_bench.treatments.pruning import retraining
from regrad_bench.treatments.pruning.stages import Prune


def test_adam_steps_a_sparse_weight_by_rows_and_the_rest_as_usual():
    layer = nn.Linear(2, 3)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    regrad.apply(layer, regrad.TopK(k=1, row_sparse=True))
    optimizer = build_optimizer(layer, Recipe(1, 0.1, (0,), "adam"))
    for unit in (0, 2):
        layer(torch.ones(1, 2))[0, unit].backward()
        optimizer.step()
        optimizer.zero_grad()
    late = (0.1 / 0.19) / (0.001 / 0.001999) ** 0.5  # a first gradient, at the second step
    coasting = (0.09 / 0.19) / (0.000999 / 0.001999) ** 0.5
    torch.testing.assert_close((weight - layer.weight)[:, 0], 0.1 * torch.tensor([1, 0, late]))
    torch.testing.assert_close(bias - layer.bias, 0.1 * torch.tensor([1 + coasting, 0, late]))


def test_adam_keeps_its_rate():
    optimizer = build_optimizer(nn.Linear(1, 1), Recipe(1, 0.1, (0,), "adam"))
    schedule = OPTIMIZERS["adam"].schedule(optimizer, 10)
    for _ in range(10):
        assert schedule.get_last_lr() == [0.1]
        optimizer.step()
        schedule.step()


def test_sparse_rows_under_sgd_are_refused_before_anything_runs(make_jobs):
    with pytest.raises(UserError, match="--optimizer adam"):
        make_jobs(rule="topk:k=2,row_sparse=true")


@pytest.mark.parametrize(("test_at", "point"), [("end", 6), ("best", 3)])
def test_the_score_is_from_the_last_point_or_the_first_best(
    make_workload, monkeypatch, test_at, point
):
    workload, seen = make_workload(test_at=test_at), []

    def evaluate(_workload, _model, split, most=None):
        if split is workload.data.test:
            return torch.tensor([len(seen) / 8])
        seen.append([0.2, 0.1, 0.9, 0.9, 0.3, 0.4][len(seen)])
        return torch.tensor(seen[-1:])

    monkeypatch.setattr(training, "evaluate", evaluate)
    assert training.train(workload, None, training.Variant(0)).test_accuracy == point / 8


def test_augmentation_gives_every_shift_and_flip_and_nothing_else():
    images = torch.zeros(400, 2, 8, 8)
    images[:, 1, 3, 1] = 1
    places = shift_and_flip(images, torch.Generator().manual_seed(0)).nonzero()
    assert places[:, 0].tolist() == list(range(400))
    wanted = {(1, row, column) for row in (2, 3, 4) for column in (0, 1, 2, 5, 6, 7)}
    assert set(map(tuple, places[:, 1:].tolist())) == wanted


def test_augmentation_changes_training_the_same_way_each_time(make_workload):
    plain, first, second = (
        training.train(make_workload(augment=augment), None, training.Variant(0))
        for augment in (False, True, True)
    )
    assert first == second != plain


def test_without_normalising_pixels_go_from_0_to_1(make_workload):
    workload = make_workload(normalise=False)
    images = workload.batch(workload.data.test, torch.arange(5)).images
    torch.testing.assert_close(images * 255, workload.data.test.images[:5].float())


def test_models_take_settings():
    model = build_model("mlp:width=20,bias=false", num_classes=10, channels=1, size=28)
    assert [tuple(p.shape) for p in model.parameters()] == [(20, 784), (20, 20), (10, 20)]


@pytest.mark.parametrize(
    "text", ["mlp:width=0", "mlp:width=1e9", "mlp:bias=2", "mlp:size=3", "resnet18:width=2"]
)
def test_a_bad_model_setting_is_named(make_jobs, text):
    with pytest.raises(UserError, match=text.partition(":")[2].partition("=")[0]):
        make_jobs(model=text)


@pytest.mark.parametrize("fn", ["round", "sign"])
def test_clip_zero_gives_autograds_own_gradient_of_a_rounding(fn):
    layer, x = nn.Linear(4, 3, bias=False), torch.randn(2, 4)
    wanted = x @ (getattr(torch, fn)(layer.weight * 8) / 8).T
    (true,) = torch.autograd.grad(wanted.sum(), layer.weight)
    regrad.apply(layer, build_rule(parse_rule(f"straight_through:fn={fn},clip=0,step=0.125")))
    torch.testing.assert_close(layer(x), wanted)
    assert torch.equal(torch.autograd.grad(layer(x).sum(), layer.weight)[0], true)


def test_a_seed_repeats_random_pruning(make_workload):
    workload, prune = make_workload(model="small_cnn"), Prune(criterion="random")
    first, second = (retraining.prune_and_retrain(workload, prune, 0, None) for _ in range(2))
    assert first.trainings == second.trainings


def test_reinit_forgets_what_was_learnt(make_workload):
    kept, fresh = (
        retraining.prune_and_retrain(make_workload(epochs=2), Prune(0.1, reinit=reinit), 0, None)
        for reinit in (False, True)
    )
    assert kept.unretrained[0].test_accuracy > 0.9 > 0.6 > fresh.unretrained[0].test_accuracy
