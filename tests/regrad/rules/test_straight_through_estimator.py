import copy
import math
import pickle

import pytest
import torch
from torch import nn

import regrad
from regrad import StraightThrough, straight_through


@pytest.mark.parametrize("compiled", [False, True])
def test_a_worked_example(compiled):
    fn = straight_through(torch.round, clip=1.5)
    fn = torch.compile(fn, backend="aot_eager", fullgraph=True) if compiled else fn
    x = torch.tensor([-2.2, -1.5, 0.4, 1.6], requires_grad=True)
    y = fn(x)
    y.backward(torch.tensor([1.0, 2, 3, 4]))
    assert (y.tolist(), x.grad.tolist()) == ([-2, -2, 0, 2], [0, 2, 3, 0])


@pytest.mark.parametrize("clip", [None, 1])
def test_the_value_is_exact_where_adding_the_difference_is_not(clip):
    x = torch.tensor([1e10, 0.1, math.inf], requires_grad=True)
    assert (x + (x.sign() - x).detach()).tolist() != [1, 1, 1]
    assert straight_through(torch.sign, clip)(x).tolist() == [1, 1, 1]


def test_stored_weights_survive_a_function_that_works_in_place():
    layer = nn.Linear(3, 3)
    before = layer.weight.detach().clone()
    with regrad.apply(layer, StraightThrough(torch.Tensor.sign_)):
        assert torch.equal(layer(torch.eye(3)), before.sign().T + layer.bias)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_sees_the_rounded_weights_also_on_a_transformers_fast_path(mode):
    block, x = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval(), torch.randn(2, 3, 4)
    twin, layers = copy.deepcopy(block), ["linear1", "norm2"]
    nn.init.normal_(block.norm2.weight)
    for name in layers:
        twin.get_submodule(name).weight.data = block.get_submodule(name).weight.data.sign()
    with regrad.apply(block, StraightThrough(torch.sign), layers), mode():
        torch.testing.assert_close(block(x), twin(x))
    assert not block.linear1._forward_pre_hooks


def test_the_plain_function_can_be_saved_with_a_model():
    assert pickle.loads(pickle.dumps(straight_through(torch.floor)))(torch.tensor(1.5)) == 1


@pytest.mark.parametrize("fn", [torch.sum, torch.Tensor.double, torch.Tensor.tolist])
def test_a_value_that_does_not_fit_names_the_layer(fn):
    model = nn.Sequential(nn.Linear(2, 3))
    with (
        regrad.apply(model, StraightThrough(fn)),
        pytest.raises((ValueError, TypeError), match=r"layer '0'.*expected .*\(3, 2\).*float32"),
    ):
        model(torch.ones(2))


@pytest.mark.parametrize(
    "settings", [{"fn": "round"}, {"on": "bias"}, {"clip": -1}, {"clip": math.nan}, {"clip": "1"}]
)
def test_bad_settings(settings):
    with pytest.raises((ValueError, TypeError), match=rf"\b{next(iter(settings))}\b"):
        StraightThrough(**settings)
