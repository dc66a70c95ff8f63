"""Rules on modules whose own code has to run."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import regrad
from regrad import Mask, StraightThrough, TopK, Transform

both_methods = pytest.mark.parametrize("method", ["hooks", "function"])
HALF = torch.tensor(0.5)


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@both_methods
@pytest.mark.parametrize("kind", [nn.Linear, Squashed])
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_a_computed_weight_is_edited_before_what_it_is_computed_from(method, kind, wrap):
    def build():
        torch.manual_seed(1)
        return wrap(kind(4, 3))

    layer, twin, x, mask = build(), build(), torch.randn(5, 4), torch.rand(3, 4)
    with parametrize.cached():
        output = twin(x)
        twin.weight.register_hook(lambda grad: grad * mask)
    output.sum().backward()
    with regrad.apply(layer, Mask(mask, "weight_grad"), method=method):
        layer(x).sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (layer, twin)))
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())  # one power iteration each
    for rule in Mask(mask, "weight_grad"), StraightThrough(torch.sign, clip=0.3):
        assert regrad.verify(layer, rule, x, method=method).ok


def test_a_weight_that_comes_from_the_users_cache_is_refused_and_left_as_it_was():
    layer = parametrizations.weight_norm(Squashed(4, 3))
    with regrad.apply(layer, StraightThrough()), parametrize.cached():
        weight = layer.weight
        with pytest.raises(regrad.Unsupported, match="cached"):
            layer(torch.ones(4))
        assert layer.weight is weight


@both_methods
@pytest.mark.parametrize("on", ["grad_input", "grad_output"])
def test_a_module_that_works_in_place_still_does(method, on):
    relu, x = nn.ReLU(inplace=True), torch.tensor([-1.0, 2], requires_grad=True)
    hidden = x * 1
    with regrad.apply(relu, Transform(lambda grad, ctx: grad / 2, on), "", method):
        relu(hidden).sum().backward()
    assert (hidden.tolist(), x.grad.tolist()) == ([0, 2], [0, 0.5])


@both_methods
def test_keyword_arguments_and_tuples(method):
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4, requires_grad=True)

    def gradient(**settings):
        return torch.autograd.grad(attention(x, x, value=x, **settings)[0].sin().sum(), x)[0]

    dense = gradient(need_weights=False)
    with regrad.apply(attention, Mask(HALF, "grad_input"), "", method):
        torch.testing.assert_close(gradient(), dense / 2)
        with pytest.raises(regrad.Unsupported, match="takes 2 tensors that need a gradient"):
            attention(x, x, 2 * x)
    with regrad.apply(attention, Mask(HALF), "", method):
        torch.testing.assert_close(gradient(need_weights=False), dense / 2)
        with pytest.raises(regrad.Unsupported, match="returns 2 tensors that need a gradient"):
            gradient()


@pytest.mark.parametrize("rule", [TopK(keep=1), Mask(torch.tensor(True), "weight_grad")])
def test_a_stock_layer_called_with_more_than_its_input(rule):
    layer, x = nn.ConvTranspose1d(2, 2, 3, stride=2), torch.randn(1, 2, 4)
    wanted = layer(x, [10]), layer(x)
    with regrad.apply(layer, rule):
        torch.testing.assert_close((layer(x, [10]), layer(input=x)), wanted)


def test_a_stock_layer_runs_under_no_torch_function_mode(monkeypatch):
    monkeypatch.delattr(torch.overrides.TorchFunctionMode, "__enter__")
    layer = nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect")
    with regrad.apply(layer, TopK(k=1, scope="channel")):
        layer(torch.randn(1, 2, 4, 4)).sin().sum().backward()
    assert layer.bias.grad.count_nonzero() == 1


def test_embeddings():
    rule, indices = Mask(torch.tensor([[1.0], [0], [1]]), "weight_grad"), torch.tensor([0, 1])
    for sparse in False, True:
        table = nn.Embedding(3, 1, sparse=sparse)
        with regrad.apply(table, rule, nn.Embedding):
            table(indices).sum().backward()
        assert table.weight.grad.to_dense().flatten().tolist() == [1, 0, 0]
    with pytest.raises(regrad.Unsupported, match="sparse gradient"):
        regrad.apply(table, rule, nn.Embedding, "hooks")
    renormed = nn.Embedding(3, 1, max_norm=1e-3)
    with regrad.apply(renormed, rule, ""), pytest.raises(regrad.Unsupported, match="changes its"):
        renormed(indices)


def test_a_weight_that_is_a_property_is_refused():
    class Wrapper(nn.Sequential):
        weight = property(lambda self: self[0].weight)

    with pytest.raises(regrad.Unsupported, match="cannot be replaced"):
        regrad.apply(Wrapper(nn.Linear(1, 1)), StraightThrough(), Wrapper)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_exception_puts_the_weight_back(failure):
    class Failing(nn.Linear):
        def forward(self, x):
            raise failure

    layer = Failing(2, 2)
    weight = layer.weight
    with regrad.apply(layer, StraightThrough()):
        with pytest.raises(failure):
            layer(torch.ones(2))
        assert layer.weight is weight


def test_a_copy_still_rounds_and_a_resized_layer_keeps_its_own():
    layer = nn.Linear(2, 2, bias=False)
    with regrad.apply(layer, StraightThrough(torch.sign)), regrad.apply(layer, TopK(k=1)):
        twin, x = copy.deepcopy(layer), torch.randn(2)
        layer(x).sum().backward()
        layer.weight = nn.Parameter(torch.randn(5, 2))
        torch.testing.assert_close(layer(x), F.linear(x, layer.weight.sign()))
        layer(x).sum().backward()
        assert layer.weight.grad.any(1).tolist() == [True] + [False] * 4
        assert torch.equal(twin(x), F.linear(x, twin.weight.sign()))


def test_a_module_that_changes_its_list_is_refused_a_copy_of_it():
    class Appends(nn.Module):
        def forward(self, features):
            features.append(features[-1] * 2)
            return features[-1]

    layer, features = Appends(), [torch.ones(2, requires_grad=True)]
    with regrad.apply(layer, Mask(HALF), ""):
        layer(features)
    assert len(features) == 2
    with regrad.apply(layer, regrad.Stop(), ""), pytest.raises(regrad.Unsupported, match="list"):
        layer(features)


@pytest.mark.parametrize(
    "rule", [regrad.Stop(), Mask(HALF, "grad_input"), Mask(HALF), StraightThrough(on="output")]
)
def test_a_gradient_in_a_dataclass_is_refused(rule):
    @dataclass
    class State:
        hidden: torch.Tensor

    class Cell(nn.Module):
        def forward(self, x, state):
            return x * 2, State(state.hidden * 2)

    layer, (x, hidden) = Cell(), torch.ones(2, requires_grad=True)
    with regrad.apply(layer, rule, ""), pytest.raises(regrad.Unsupported, match="dataclass"):
        layer(x, State(hidden))


@both_methods
def test_reading_a_blocks_grad_input_leaves_a_capture_as_it_is(method):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    rule = Transform(lambda grad, ctx: grad + 0 * ctx.grad_input)
    with regrad.apply(model, rule, "1", method), regrad.capture(model) as captured:
        model(torch.ones(1, 2)).sum().backward()
    assert torch.equal(captured["1.0"][0].grad_output, torch.ones(1, 2))


@pytest.mark.parametrize("rule", [TopK(keep=1), Mask(torch.ones(())), regrad.PrunedWeights(0)])
def test_a_conv_forward_of_the_instance_still_runs(rule):
    layer, x = nn.Conv1d(2, 2, 1), torch.randn(1, 2, 3)
    layer._conv_forward = lambda x, weight, bias: F.conv1d(x.flip(-1), weight, bias)
    wanted = layer(x)
    with regrad.apply(layer, rule):
        assert torch.equal(layer(x), wanted)


@pytest.mark.parametrize(
    "rule",
    [
        Mask(torch.tensor([0.0, 1])),
        Mask(lambda ctx: ctx.grad_output > 1),
        TopK(k=1),
        StraightThrough(torch.clone, "output", clip=2),
    ],
)
@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("ignored", [False, True])
def test_an_in_place_module_whose_result_may_be_ignored(rule, view, ignored):
    layer, x = nn.ReLU(inplace=True), torch.tensor([[3.0, 1]], requires_grad=True)
    with regrad.apply(layer, rule, ""):
        result = layer(y := x.clone()[:] if view else x.clone())
    (y if ignored else result).backward(torch.tensor([[1.0, 2]]))
    assert x.grad.tolist() == [[0, 2]]


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


@pytest.mark.parametrize(
    "rule",
    [Mask(torch.tensor([0.0, 1])), TopK(k=1), StraightThrough(torch.clone, "output", clip=4)],
)
@pytest.mark.parametrize("view", [False, True])
def test_an_in_place_module_that_does_not_say_so(rule, view):
    layer, x = Doubling(), torch.tensor([[3.0, 1]], requires_grad=True)
    with regrad.apply(layer, rule, ""):
        layer(y := x.clone()[:] if view else x.clone())
    y.backward(torch.tensor([[1.0, 2]]))
    assert x.grad.tolist() == [[0, 4]]


def test_an_in_place_module_on_a_view_in_a_list_is_refused():
    class First(nn.Module):
        def forward(self, features):
            return features[0].mul_(2)

    layer, x = First(), torch.ones(2, requires_grad=True)
    with regrad.apply(layer, Mask(HALF), ""), pytest.raises(regrad.Unsupported, match="inplace"):
        layer([x.clone()[:]])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("on", ["input", "output"])
def test_an_in_place_module_leaves_rounded_values_only_where_it_wrote(mode, on):
    layer = nn.ReLU(inplace=True)
    with regrad.apply(layer, StraightThrough(on=on), ""), mode():
        layer(x := torch.tensor([-1.2, 1.7]))
    assert x.tolist() == [0, 2]
    idle = nn.Dropout(inplace=True).eval()
    with regrad.apply(idle, StraightThrough(on=on), ""), mode():
        assert (idle(x := torch.tensor([1.25])).item(), x.item()) == (1, 1.25)
