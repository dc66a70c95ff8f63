"""Several rules on one layer."""

from contextlib import ExitStack
from itertools import permutations

import pytest
import torch
from torch import nn

import regrad
from regrad import Mask, PrunedWeights, Stop, StraightThrough, TopK, Transform
from regrad.testing import oracle


def gradients(layer, x, grad, rules, method):
    with ExitStack() as handles:
        for rule in rules:
            named = isinstance(rule, TopK) or method in ("hooks", "function")
            handles.enter_context(regrad.apply(layer, rule, method=method if named else "auto"))
        return oracle.gradients(layer, x, grad)


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])
def test_kinds_act_in_one_order_however_they_were_attached(method):
    layer, x, grad = nn.Linear(6, 8), torch.randn(2, 3, 6), torch.randn(2, 3, 8)
    on_output, on_weight = torch.rand(8), torch.rand(8, 6) < 0.5
    weight = layer.weight.detach()
    kept = oracle.top_k(layer, grad * on_output, k=2).double().view(6, 8)
    wanted = {
        "input": (kept @ (weight.sign() * oracle.weights_that_stay(weight, 0.5)).double()).view_as(
            x
        ),
        "weight": kept.T @ x.double().view(6, 6) * on_weight * (weight.abs() <= 0.3),
        "bias": kept.sum(0),
    }
    rules = [StraightThrough(torch.sign, clip=0.3), TopK(k=2), Mask(on_output), PrunedWeights(0.5)]
    for order in permutations(rules):
        found = gradients(layer, x, grad, [*order, Mask(on_weight, "weight_grad")], method)
        oracle.assert_gradients(found, wanted)


@pytest.mark.parametrize("method", ["hooks", "function"])
def test_rules_of_one_kind_act_in_the_order_of_attaching(method):
    layer, x, grad = nn.Linear(1, 1), torch.tensor([-0.4]), torch.ones(1)
    add, triple = Transform(lambda grad, ctx: grad + 1), Mask(torch.tensor(3.0))
    assert gradients(layer, x, grad, [add, triple], method)["bias"] == 6
    assert gradients(layer, x, grad, [triple, add], method)["bias"] == 4
    assert gradients(layer, x, grad, [triple, triple], method)["bias"] == 9
    floor, size = StraightThrough(torch.floor, "input"), StraightThrough(torch.abs, "input")
    assert gradients(layer, x, grad, [floor, size], method)["weight"] == 1
    assert gradients(layer, x, grad, [size, floor], method)["weight"] == 0


def test_a_stopped_weight_leaves_the_other_rules_working():
    layer, x = nn.Linear(3, 4), torch.randn(3, requires_grad=True)
    for rule in Mask(torch.ones(1), "weight_grad"), TopK(k=1), Stop("weight"):
        regrad.apply(layer, rule)
    layer(x).backward(torch.arange(4.0))
    assert layer.weight.grad is None
    torch.testing.assert_close(x.grad, 3 * layer.weight[3])


def test_the_method_follows_the_rules_that_remain():
    layer = nn.Linear(32, 32)
    mask = regrad.apply(layer, Mask(torch.ones(1)))
    with regrad.apply(layer, TopK(k=1), method="fused_cpu"):
        assert mask.methods == {"": "fused_cpu"}
    layer(torch.ones(32))
    assert mask.methods == {"": "function"}


def test_a_named_method_is_back_as_soon_as_its_rule_resumes():
    layer = nn.Linear(4, 4)
    named = regrad.apply(layer, TopK(k=1), method="fused_cpu")
    named.pause()
    with regrad.apply(layer, Mask(torch.ones(1))):
        layer(torch.ones(4))
    named.resume()
    assert named.methods == {"": "fused_cpu"}
