import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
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


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return (x / self.step).round() * self.step


@pytest.mark.parametrize("on", ["weight", "input", "output"])
def test_a_parameter_that_would_never_learn_is_refused(on):
    layer, quantiser = nn.Linear(3, 3), Quantiser()
    with regrad.apply(layer, StraightThrough(quantiser, on)):
        with pytest.raises(regrad.Unsupported, match="register_parametrization"):
            layer(torch.ones(3))
        quantiser.requires_grad_(False)
        layer(torch.ones(3)).sum().backward()
    with pytest.raises(regrad.Unsupported, match="never learn"):
        straight_through(Quantiser())(torch.ones(3))


def test_a_scale_made_of_the_tensor_itself_is_a_constant():
    weight = torch.tensor([1.0, -3], requires_grad=True)
    for x in weight, weight * 1:
        y = straight_through(lambda value, x=x: value.sign() * x.abs().mean())(x)
        assert (y.tolist(), torch.autograd.grad(y.sum(), weight)[0].tolist()) == ([2, -2], [1, 1])


class Attend(nn.Module):
    def forward(self, x, additive):
        return F.scaled_dot_product_attention(x, x, x, additive)


def test_attention_masks_are_not_rounded():
    x, soft = torch.randn(3, 4), torch.randn(3, 3)
    causal, block = nn.Transformer.generate_square_subsequent_mask(3), Attend()
    attention = nn.MultiheadAttention(4, 2)
    calls = [
        lambda x: block(x, causal),
        lambda x: block(x, causal.nan_to_num()),
        lambda x: attention(x, 2 * x, 3 * x, attn_mask=soft)[0],
        lambda x: attention(x, 2 * x, 3 * x, soft[0])[0],
    ]
    signs = x.sign()
    wanted = [block(signs, causal)] * 2 + [
        attention(signs, signs, signs, attn_mask=soft)[0],
        attention(signs, signs, signs, soft[0])[0],
    ]
    rule = StraightThrough(torch.sign, "input")
    with regrad.apply(block, rule, ""), regrad.apply(attention, rule, ""):
        torch.testing.assert_close([call(x) for call in calls], wanted)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("clip", [None, 1])
@pytest.mark.parametrize("on", ["input", "output"])
def test_a_nested_batch_gets_what_each_example_gets(layout, clip, on):
    layer, examples = nn.Linear(4, 3), [torch.randn(n, 4, requires_grad=True) for n in (2, 5)]

    def results(outputs):
        loss = sum(output.sin().sum() for output in outputs)
        return [*outputs, *torch.autograd.grad(loss, [*examples, layer.weight])]

    with regrad.apply(layer, StraightThrough(torch.round, on, clip)):
        found = layer(torch.nested.as_nested_tensor(examples, layout=layout)).unbind()
        torch.testing.assert_close(results(found), results([layer(x) for x in examples]))


@pytest.mark.parametrize("clip", [None, 1])
@pytest.mark.parametrize("shape", [(1, 5, 5, 3), (2, 1, 1, 3), (2, 5, 5, 1)])
def test_the_strides_stay_as_they_are(shape, clip):
    image = torch.randn(shape).permute(0, 3, 1, 2)
    for x in image, image.contiguous(), image[0].unsqueeze(0):
        assert straight_through(torch.round, clip)(x).stride() == x.stride()


def test_the_rule_can_be_copied_and_pickled():
    rule = StraightThrough(torch.sign, "input", 1)
    assert pickle.loads(pickle.dumps(rule)) == copy.deepcopy(rule) == rule
