"""Whatever happens between the two passes, checkpointing gives the gradient of a plain call."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import regrad
from regrad import CompressSaved, Mask, PrunedWeights, StraightThrough, TopK


def repeat(function, x, grad):
    with torch.enable_grad():
        function(x := x.detach().requires_grad_()).backward(grad)
    return None, x.grad


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(context, function, x):
        context.given = function, x
        return function(x)

    @staticmethod
    def backward(context, grad):
        return repeat(*context.given, grad)


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.given = inputs

    @staticmethod
    def backward(ctx, grad):
        return repeat(*ctx.given, grad)


selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=selective),
    "nested": lambda f, x: checkpoint(
        partial(checkpoint, f, use_reentrant=False), x, use_reentrant=True
    ),
    "by hand": ByHand.apply,
    "with setup_context": WithSetup.apply,
}
RULES = {
    "sign": StraightThrough(torch.sign),
    "topk": TopK(k=2),
    "pruned": PrunedWeights(0.5, passes="both"),
    "compress": CompressSaved(),
}


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 2, 8, 0.0)


def removed(model, rule, forward):
    with regrad.apply(model, rule):
        return forward()


def paused(model, rule, forward):
    handle = regrad.apply(model, rule)
    output = forward()
    handle.pause()
    return output


def applied_late(model, rule, forward):
    output = forward()
    regrad.apply(model, rule)
    return output


def swapped(model, rule, forward):
    handle = regrad.apply(model, rule)
    output = forward()
    handle.rule = CompressSaved(bits=2) if isinstance(rule, CompressSaved) else TopK(k=1)
    return output


def gradients(call, between, rule):
    model, x = Block(), torch.randn(3, 2, 4, requires_grad=True)
    between(model, rule, lambda: call(model, x)).sin().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("between", [removed, paused, applied_late, swapped])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_recomputation_runs_under_the_rule_of_its_forward_pass(kind, rule, between):
    wanted = gradients(lambda model, x: model(x), between, RULES[rule])
    torch.testing.assert_close(gradients(CHECKPOINTS[kind], between, RULES[rule]), wanted)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "by hand"])
def test_each_pass_keeps_the_mask_that_it_saw(kind):
    layer, mask, x = nn.Linear(2, 2), torch.empty(2), torch.ones(1, 2, requires_grad=True)
    loss = 0
    with regrad.apply(layer, Mask(mask)):
        for values in [1.0, 0.0], [0.0, 3.0]:
            mask.copy_(torch.tensor(values))
            loss = loss + CHECKPOINTS[kind](layer, x).sum()
    loss.backward()
    assert layer.bias.grad.tolist() == [1, 3]


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_each_pass_keeps_the_pruned_weights_that_it_saw(kind):
    layer, mask, x = nn.Linear(2, 1), torch.ones(1, 2), torch.ones(1, 2, requires_grad=True)
    with regrad.apply(layer, PrunedWeights(mask=mask)):
        loss = CHECKPOINTS[kind](layer, x).sum()
        mask.zero_()
        loss.backward()
    assert torch.equal(x.grad, layer.weight)


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant"])
def test_a_new_pass_is_plain_and_the_rule_goes_with_the_last_graph(kind):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    plain = layer(x)
    output = removed(layer, RULES["sign"], lambda: CHECKPOINTS[kind](layer, x))
    assert torch.equal(layer(x), plain)
    del output
    gc.collect()
    assert "forward" not in vars(layer)
