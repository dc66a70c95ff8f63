"""The gradient's error, against the variance of gradients from really different batches."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

import regrad
from regrad_bench.advice.live import LiveWorkload
from regrad_bench.errors import UserError
from regrad_bench.measure.gradient_error import measure_gradient_error
from regrad_bench.treatments.baselines.layout import to_channels_last

WIDTH = 96


class WithLoss(nn.Sequential):
    def forward(self, x, y):
        output = super().forward(x)
        return {"loss": (output - y).square().mean(), "output": output}


def draw():
    """The offsets give the gradient a mean that is far larger than its noise."""
    return torch.randn(64, WIDTH) + 1, torch.randn(64, WIDTH) + 3


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.fixture
def error_of(make_jobs):
    (job,) = make_jobs()

    def measure(model, attach, batch=None, loss=squared_error):
        workload = LiveWorkload(replace(job.cell, rule=None), model, batch or draw(), loss)
        return measure_gradient_error(workload, attach)

    torch.manual_seed(0)
    return measure


@pytest.mark.parametrize("gives_loss", [False, True])
def test_it_is_the_squared_distance_over_the_variance_between_batches(error_of, gives_loss):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    batches = [draw() for _ in range(100)]
    grads = torch.stack(
        [torch.autograd.grad(squared_error(layer, x), layer.weight)[0] for x in batches]
    )
    halved = partial(regrad.apply, rule=regrad.Transform(lambda grad, _: grad / 2))
    if gives_loss:
        found = error_of(WithLoss(layer), halved, batches[0], lambda m, x: m(*x)["loss"])
    else:
        found = error_of(layer, halved, batches[0])
    expected = (grads[0] / 2).square().sum() / grads.var(0).sum()
    assert expected > 10
    assert found.value == pytest.approx(float(expected), rel=0.2)


def test_a_models_own_loss_beside_another_term_does_not_pass_for_variance(error_of):
    def loss(model, batch):
        found = model(*batch)
        return found["loss"] + found["output"].mean() / 1000

    layer, batch = nn.Linear(WIDTH, WIDTH), draw()
    halved = partial(regrad.apply, rule=regrad.Transform(lambda grad, _: grad / 2))
    found = error_of(WithLoss(layer), halved, batch, loss)
    assert found.value == pytest.approx(error_of(layer, halved, batch).value, rel=0.5)


def test_a_loud_head_does_not_hide_the_other_layers(error_of):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    model[2].weight.data /= 1000
    found = error_of(model, partial(regrad.apply, rule=regrad.Stop(on="input"), layers="2"))
    assert found.whole < 0.01 and found.value > 1


@pytest.mark.parametrize(
    "attach",
    [
        to_channels_last,
        partial(regrad.apply, rule=regrad.CompressSaved(bits=8)),
        partial(regrad.apply, rule=regrad.Int8(passes="both"), method="function"),
    ],
    ids=["layout", "compressed", "int8"],
)
def test_a_models_own_randomness_and_state_are_no_error(error_of, attach):
    normed = nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 3))
    model = nn.Sequential(
        nn.Conv2d(8, 8, 3), nn.Dropout(), nn.Conv2d(8, 8, 3), StochasticDepth(0.5, "row"), normed
    )
    batch = torch.randn(32, 8, 8, 8), torch.randn(32, 8, 2, 2)
    assert error_of(model, attach, batch).value < 0.005


def test_a_gradient_that_is_not_finite_has_no_figure(error_of):
    spoiled = partial(regrad.apply, rule=regrad.Transform(lambda grad, _: grad / 0))
    with pytest.raises(UserError, match="not finite"):
        error_of(nn.Linear(WIDTH, WIDTH), spoiled)


def test_pruning_has_none(make_jobs):
    with pytest.raises(UserError, match="no gradient_error"):
        make_jobs(rule="prune:ratio=0.5", measure="gradient_error")
