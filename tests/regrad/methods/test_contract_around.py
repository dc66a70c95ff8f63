"""Mask, Transform, StraightThrough and Stop × method × layer: equal to float64 dense autograd."""

import copy

import pytest
import torch
from torch import nn

import regrad
from regrad import Mask, Stop, StraightThrough, Transform
from regrad.testing import oracle

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Squashed(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).sin()


IMAGES = (3, 4, 6, 5)
LAYERS = {
    "linear": (lambda: nn.Linear(7, 7), (7, 7)),
    "linear on sequences": (lambda: nn.Linear(7, 5), (2, 3, 7)),
    "conv strided": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 0), dilation=2), IMAGES),
    "conv same": (lambda: nn.Conv2d(4, 6, (4, 3), padding="same", groups=2), IMAGES),
    "conv reflect": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), IMAGES),
    "conv1d unbatched": (lambda: nn.Conv1d(4, 6, 3), (4, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), IMAGES),
    "subclass": (lambda: Squashed(4, 6, 3), IMAGES),
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGES),
    "layer norm": (lambda: nn.LayerNorm(5), IMAGES),
}
GRADIENTS = {"grad_input": "input", "weight_grad": "weight", "bias_grad": "bias"}


@pytest.fixture(params=LAYERS)
def case(request):
    build, shape = LAYERS[request.param]
    layer, x = build(), torch.randn(shape)
    nn.init.normal_(layer.weight)
    return layer, x, torch.randn_like(layer(x))


@pytest.fixture(params=["hooks", "function"])
def run(request, case):
    def under(rule):
        layer, x, grad = case
        x = x.detach().requires_grad_()
        layer.zero_grad()
        with regrad.apply(layer, rule, "", request.param) as handle:
            output = layer(x)
            value = output.detach().clone()
            output.mul_(2).backward(grad / 2)  # as after ReLU(inplace=True)
        assert handle.methods == {"": request.param}
        assert regrad.verify(layer, rule, x, "", request.param).ok
        return value, {"input": x.grad, "weight": layer.weight.grad, "bias": layer.bias.grad}

    return under


@pytest.mark.parametrize("on", ["grad_output", *GRADIENTS])
def test_mask_and_transform(case, run, on):
    layer, x, grad = case
    wanted = oracle.dense_gradients(layer, x, grad)
    context = {"weight": layer.weight, "bias": layer.bias, "input": x, "grad_output": grad}
    context["grad_input"] = wanted["input"]
    mask = torch.rand((grad if on == "grad_output" else wanted[GRADIENTS[on]]).shape)
    if on == "grad_output":
        wanted = oracle.dense_gradients(layer, x, grad * mask)
    else:
        wanted[GRADIENTS[on]] = wanted[GRADIENTS[on]] * mask
    seen = []

    def multiply(grad, ctx):
        seen.append({field: getattr(ctx, field) for field in context})
        return grad * mask

    for rule in Mask(mask, on), Transform(multiply, on):
        output, found = run(rule)
        assert torch.equal(output, layer(x))
        oracle.assert_gradients(found, wanted)
    oracle.assert_gradients(seen[0], context)


@pytest.mark.parametrize("on", ["weight", "input", "output"])
def test_straight_through(case, run, on):
    layer, x, grad = case
    twin, clip = copy.deepcopy(layer), 0.8
    if on == "weight":
        twin.weight.data.round_()
    seen = x.round() if on == "input" else x
    value = twin(seen)
    inside = {"weight": layer.weight, "input": x, "output": value}[on].abs() <= clip
    wanted = oracle.dense_gradients(twin, seen, grad * inside if on == "output" else grad)
    if on != "output":
        wanted[on] = wanted[on] * inside
    output, found = run(StraightThrough(torch.round, on, clip))
    assert torch.equal(output, value.round() if on == "output" else value)
    oracle.assert_gradients(found, wanted)


@pytest.mark.parametrize("on", ["input", "weight"])
def test_stop(case, run, on):
    layer, x, grad = case
    wanted = oracle.dense_gradients(layer, x, grad)
    output, found = run(Stop(on))
    assert torch.equal(output, layer(x))
    assert found.pop(on) is None
    del wanted[on]
    oracle.assert_gradients(found, wanted)
