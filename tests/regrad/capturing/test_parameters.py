"""`params` holds what backward left, and `assign` undoes nothing that came after."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regrad


@pytest.fixture
def layer():
    return nn.Linear(3, 2)


def loss(layer, seed=1):
    return layer(torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))).square().sum()


def true_gradients(layer):
    named = dict(layer.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss(layer), list(named.values())), strict=True))


def grads(layer):
    return {name: parameter.grad.clone() for name, parameter in layer.named_parameters()}


def sgd(parameters):
    """This one also writes to `.grad` as it steps."""
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, foreach=True)


AFTERWARDS = {
    "step": lambda layer: sgd(layer.parameters()).step(),
    "zero_grad": lambda layer: layer.zero_grad(),
    "zeros": lambda layer: layer.zero_grad(set_to_none=False),
    "clip": lambda layer: nn.utils.clip_grad_norm_(layer.parameters(), 0.01),
}


@pytest.mark.parametrize("then", AFTERWARDS)
def test_params_are_what_backward_left(layer, then):
    wanted = true_gradients(layer)
    with regrad.capture(layer) as c:
        loss(layer).backward()
        AFTERWARDS[then](layer)
    assert_close(c.params, wanted)
    assert_close(pickle.loads(pickle.dumps(c)).params, wanted)


@pytest.mark.parametrize("set_to_none", [True, False, None])
@pytest.mark.parametrize("on_node", [False, True])
def test_a_step_inside_backward(layer, set_to_none, on_node):
    wanted, before = true_gradients(layer), layer.bias.detach().clone()
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in layer.parameters()]
    for parameter, node in zip(layer.parameters(), nodes, strict=True):

        def update(*_, optimizer=sgd([parameter])):  # noqa: B008
            optimizer.step()
            if set_to_none is not None:
                optimizer.zero_grad(set_to_none)

        (node.register_hook if on_node else parameter.register_post_accumulate_grad_hook)(update)
    with regrad.capture(layer) as c:
        loss(layer).backward()
    assert_close(c.params, wanted)
    assert list(c.params) == ["weight", "bias"]
    assert_close(layer.bias, before - 0.19 * wanted["bias"])


def test_a_hook_that_edits_a_gradient_is_part_of_backward(layer):
    wanted = 2 * true_gradients(layer)["bias"]
    layer.bias.register_post_accumulate_grad_hook(lambda p: [p.grad.mul_(2)].clear())
    with regrad.capture(layer) as c:
        loss(layer).backward()
    assert_close(c.params["bias"], wanted)


def by_hand(layer, *_):
    for parameter in layer.parameters():
        parameter.grad = parameter.grad / 4


SHRINKS = {
    "unscale": lambda layer, scaler: scaler.unscale_(sgd(layer.parameters())),
    "norm": lambda layer, _: nn.utils.clip_grad_norm_(layer.parameters(), 0.01),
    "value": lambda layer, _: nn.utils.clip_grad_value_(layer.parameters(), 0.01),
    "by hand": by_hand,
}


@pytest.mark.parametrize("shrink", SHRINKS)
@pytest.mark.parametrize("assigned_before", [False, True])
def test_assign_keeps_unscaling_and_clipping_and_refuses_an_edit(layer, shrink, assigned_before):
    scaler = torch.amp.GradScaler("cpu")
    with regrad.capture(layer) as c:
        scaler.scale(loss(layer)).backward()
    if assigned_before:
        c.params["bias"] *= -3
        c.assign(layer)
    SHRINKS[shrink](layer, scaler)
    wanted = grads(layer)
    c.assign(layer)
    c.params["weight"] *= 2
    with pytest.raises(ValueError, match=r"'weight'.*Assign first"):
        c.assign(layer)
    assert_close(grads(layer), wanted, rtol=0, atol=0)


def test_assign_refuses_to_undo_another_change_in_place(layer):
    with regrad.capture(layer) as c:
        loss(layer).backward()
    layer.weight.grad.neg_()
    with pytest.raises(ValueError, match="'weight' was changed in place"):
        c.assign(layer)
    layer.zero_grad(set_to_none=False)
    c.assign(layer)
    assert_close(grads(layer), true_gradients(layer))


def test_assign_replaces_the_gradients_of_a_later_pass(layer):
    with regrad.capture(layer) as c:
        loss(layer).backward()
    layer.zero_grad()
    loss(layer, seed=2).backward()
    c.params["bias"] += layer.bias.grad
    c.assign(layer)
    assert_close(grads(layer), c.params)
