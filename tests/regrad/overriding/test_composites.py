"""An override reaches the ops inside torch's Python functions, and attention's softmax."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import regrad


def gradient(function, x):
    return torch.autograd.grad(function(x).square().sum(), x)[0]


@pytest.mark.parametrize(
    ("op", "function", "by_hand"),
    [
        (torch.norm, F.normalize, lambda x: x / x.norm(dim=1, keepdim=True).detach()),
        (torch.tanh, F.tanhshrink, lambda x: x - x.tanh().detach()),
        (torch.softmax, lambda x: x + F.softmin(x, 1), lambda x: x + (-x).softmax(1).detach()),
        (torch.mul, lambda x: 2 / x, lambda x: 2 / x),  # one operator, however torch computes it
    ],
)
def test_an_op_inside_a_python_function(op, function, by_hand):
    x = torch.randn(2, 3, requires_grad=True)
    assert_close(gradient(regrad.override({op: None})(function), x), gradient(by_hand, x))


@pytest.mark.parametrize("need_weights", [True, False])
def test_the_softmax_of_multihead_attention(need_weights):
    layer, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4, requires_grad=True)

    def stock(x):
        return layer(x, x, x, need_weights=need_weights)[0]

    def by_hand(x):
        q, k, v = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).chunk(3, 1)
        return layer.out_proj((q @ k.T / 2).softmax(1).detach() @ v)

    overridden = regrad.override({torch.softmax: None})(stock)
    assert torch.equal(overridden(x), stock(x))
    assert_close(gradient(overridden, x), gradient(by_hand, x))


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": True},
        {"scale": 0.3},
        {"attn_mask": torch.ones(3, 5).tril(-1).bool()},
        {"attn_mask": torch.linspace(-1, 1, 5).expand(3, 5)},
        {"dropout_p": 0.5},
    ],
)
def test_fused_attention_with_twice_the_softmaxs_gradient(settings):
    inputs = [torch.randn(2, *size, 4, requires_grad=True) for size in ((4, 3), (2, 5), (2, 5))]

    def twice(grad, x):
        y = x.softmax(-1)
        return 2 * y * (grad - (grad * y).sum(-1, keepdim=True))

    def run():
        torch.manual_seed(1)
        y = F.scaled_dot_product_attention(*inputs, **settings, enable_gqa=True)
        return y, *torch.autograd.grad(y.sin().sum(), inputs)

    y, query, key, value = run()
    assert_close(regrad.override({torch.softmax: twice})(run)(), (y, 2 * query, 2 * key, value))


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_keeps_both_its_rule_and_the_override(need_weights):
    layer, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4, requires_grad=True)

    @regrad.override({torch.softmax: None})
    def run(x):
        return layer(x, x, x, need_weights=need_weights)[0]

    wanted = 2 * gradient(run, x)
    with regrad.apply(layer, regrad.Transform(lambda grad, ctx: 2 * grad), "out_proj"):
        assert_close(gradient(run, x), wanted)


@pytest.mark.parametrize("function", [F.linear, lambda x, weight: F.linear(x, F.normalize(weight))])
def test_a_weight_that_a_parent_reads_keeps_its_rule_or_is_refused(function):
    class Parent(nn.Sequential):
        def forward(self, x):
            return function(x, self[0].weight)

    model, x = Parent(nn.Linear(4, 3)), torch.randn(2, 4)

    @regrad.override({torch.norm: None})
    def weight_gradient():
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]

    wanted = 2 * weight_gradient()
    with regrad.apply(model, regrad.Transform(lambda grad, ctx: 2 * grad)):
        assert_close(weight_gradient(), wanted)
    with (
        regrad.apply(model, regrad.TopK(k=1)),
        pytest.raises(regrad.Unsupported),
        regrad.override({F.linear: lambda grad, x, weight: (None, grad.T @ x)}),
    ):
        model(x).sum().backward()


def test_subclasses_and_other_modes_still_get_the_whole_call():
    seen = []

    class Noted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(("subclass", func))
            return super().__torch_function__(func, types, args, kwargs)

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(("mode", func))
            return func(*args, **kwargs or {})

    x = torch.randn(3, requires_grad=True)
    noted = x.as_subclass(Noted)
    with Noting(), regrad.override({torch.tanh: None}):
        y = F.tanhshrink(noted)
    assert seen == [("mode", F.tanhshrink), ("subclass", F.tanhshrink)]
    assert type(y) is Noted
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 1]


def test_an_error_inside_leaves_the_modes_in_order():
    with torch.device("cpu"), regrad.override({torch.tanh: None}):
        modes = torch.overrides._get_current_function_mode_stack()
        with pytest.raises(IndexError):
            F.normalize(torch.ones(2), dim=3)
        assert torch.overrides._get_current_function_mode_stack() == modes


@pytest.mark.parametrize(
    ("op", "call"),
    [
        (torch.round, torch.round),
        (torch.round, torch.round_),
        (F.dropout, lambda x: F.dropout(x, training=False)),
    ],
)
def test_one_channels_last_image_keeps_its_strides(op, call):
    x = torch.randn(1, 5, 5, 4).permute(0, 3, 1, 2).requires_grad_()
    norm, grad = nn.BatchNorm2d(4), torch.randn(1, 4, 5, 5)
    stock = call(x.detach() * 3)
    with regrad.override({op: "identity"}):
        y = call(x * 3)
    assert y.stride() == stock.stride()
    plain = stock.contiguous().requires_grad_()
    wanted = 3 * torch.autograd.grad(norm(plain), plain, grad)[0]
    assert_close(torch.autograd.grad(norm(y), x, grad)[0], wanted)
