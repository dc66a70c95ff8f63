import gc
import math
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import regrad
from regrad import Mask, TopK

FREE = torch.tensor([[True, False, True], [False, False, True]])
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.1, weight_decay=0.1),
    "fused adamw": partial(optim.AdamW, lr=0.1, fused=True),
    "rmsprop": partial(optim.RMSprop, momentum=0.9),
    "lbfgs": partial(optim.LBFGS, lr=0.1, max_iter=2),
}


def moved(layer, optimizer, steps=2, calls=1):
    """Which weights changed. The backward pass runs inside `step`, as it does under Lightning."""
    before, x = layer.weight.detach().clone(), torch.randn(4, layer.weight.shape[1])

    def closure():
        optimizer.zero_grad()
        loss = sum(layer(x).square().sum() for _ in range(calls))
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return (layer.weight != before).tolist()


def warmed_up(build=OPTIMIZERS["sgd"]):
    layer = nn.Linear(3, 2)
    optimizer = build(layer.parameters())
    moved(layer, optimizer)
    return layer, optimizer


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("mask", [FREE, lambda ctx: FREE.float()], ids=["tensor", "function"])
@pytest.mark.parametrize("method", ["hooks", "function"])
def test_masked_weights_stay_bit_identical_only_when_held(build, mask, method):
    layer, optimizer = warmed_up(build)
    with regrad.apply(layer, Mask(mask, "weight_grad", hold=False), method=method) as handle:
        assert all(map(all, moved(layer, optimizer)))
        handle.hold(optimizer)
        assert moved(layer, optimizer) == FREE.tolist()
    assert all(map(all, moved(layer, optimizer)))


def test_it_follows_pauses_and_swaps():
    layer, optimizer = warmed_up()
    handle = regrad.apply(layer, Mask(FREE, "weight_grad"))
    handle.hold(optimizer)
    handle.pause()
    assert all(map(all, moved(layer, optimizer)))
    handle.resume()
    handle.rule = Mask(lambda ctx: ~FREE, "weight_grad")
    assert moved(layer, optimizer) == (~FREE).tolist()
    handle.rule = TopK(keep=1)
    assert all(map(all, moved(layer, optimizer)))


def test_a_weight_is_held_if_every_call_of_the_step_masks_it():
    layer, optimizer = warmed_up()
    rule = Mask(lambda ctx: torch.arange(3) == ctx.call, "weight_grad")
    regrad.apply(layer, rule).hold(optimizer)
    assert moved(layer, optimizer, calls=2) == [[True, True, False]] * 2
    assert moved(layer, optimizer, calls=1) == [[True, False, False]] * 2


def test_the_masks_of_a_step_that_was_skipped_release_nothing():
    layer, optimizer = warmed_up()
    rule = Mask(lambda ctx: FREE | ~ctx.grad_output.isfinite().all(), "weight_grad")
    regrad.apply(layer, rule).hold(optimizer)
    (math.inf * layer(torch.ones(3))).sum().backward()
    assert moved(layer, optimizer, steps=1) == FREE.tolist()


def test_a_bias_and_a_replaced_parameter():
    layer, optimizer = warmed_up()
    rule = Mask(lambda ctx: torch.arange(len(ctx.bias)) > 0, "bias_grad")
    regrad.apply(layer, rule).hold(optimizer)
    moved(layer, optimizer)
    layer.weight, layer.bias = nn.Parameter(torch.ones(3, 3)), nn.Parameter(torch.ones(3))
    optimizer.param_groups[0]["params"] = list(layer.parameters())
    moved(layer, optimizer)
    assert (layer.bias == 1).tolist() == [True, False, False]


def test_what_cannot_be_held_is_refused():
    layer, optimizer = warmed_up()
    with pytest.raises(ValueError, match="needs a Mask on 'weight_grad'"):
        regrad.apply(layer, Mask(FREE)).hold(optimizer)
    with pytest.raises(ValueError, match="updates no weight"):
        regrad.apply(nn.Linear(3, 2), Mask(FREE, "weight_grad")).hold(optimizer)
    with pytest.raises(TypeError, match="Optimizer"):
        regrad.apply(layer, Mask(FREE, "weight_grad")).hold(layer)
    normed = parametrizations.weight_norm(nn.Linear(3, 2))
    with pytest.raises(regrad.Unsupported, match="computed from other parameters"):
        regrad.apply(normed, Mask(FREE, "weight_grad")).hold(optim.SGD(normed.parameters()))
    assert not optimizer._optimizer_step_pre_hooks


def test_weights_stay_held_when_pruning_comes_between_backward_and_step():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    rule = Mask(lambda ctx: ctx.weight > 0, on="weight_grad")
    with regrad.apply(model, rule, "0") as handle:
        handle.hold(optimizer)
        model(x).sum().backward()
        regrad.prune_filters(model, x, 0.5, criterion="taylor", optimizer=optimizer)
        before = model[0].weight.detach().clone()
        optimizer.step()
    assert torch.equal(model[0].weight != before, before > 0)


def test_what_a_subclass_writes_after_its_parents_step_is_held_too():
    class Shrinking(optim.SGD):
        def step(self, closure):
            super().step(closure)
            layer.weight.data.mul_(0.5)

    layer = nn.Linear(3, 2)
    optim.SGD(layer.parameters())  # only now does torch put hooks around the parent's step
    optimizer = Shrinking(layer.parameters())
    with regrad.apply(layer, Mask(FREE, on="weight_grad")) as handle:
        handle.hold(optimizer)
        assert moved(layer, optimizer) == FREE.tolist()


def test_a_schedule_that_came_first_does_not_swap_the_mask_within_a_step():
    layer = nn.Linear(3, 2)
    optimizer = OPTIMIZERS["sgd"](layer.parameters())
    with regrad.apply(layer, Mask(FREE, on="weight_grad")) as handle:
        handle.schedule(optimizer, lambda step: Mask(~FREE if step else FREE, on="weight_grad"))
        handle.hold(optimizer)
        assert moved(layer, optimizer, steps=1) == FREE.tolist()
        assert moved(layer, optimizer, steps=1) == (~FREE).tolist()


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_fixed_mask_holds_by_default(build):
    layer, optimizer = warmed_up(build)
    with regrad.apply(layer, Mask(FREE, "weight_grad")) as handle:
        assert moved(layer, optimizer) == FREE.tolist()
        handle.pause()
        assert all(map(all, moved(layer, optimizer)))


def step(model, optimizer, x):
    """Which entries of each parameter a step changes."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()
    return {name: p != before[name] for name, p in model.named_parameters()}


def test_a_dict_masks_and_holds_the_layers_that_it_names():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 4), nn.Linear(4, 2))
    masks = {"0": FREE, "2": torch.arange(4) > 1}
    with regrad.apply(model, Mask(masks, "weight_grad")):
        changed = step(model, OPTIMIZERS["adam"](model.parameters()), torch.randn(5, 3))
    for name, free in (masks | {"1": torch.tensor(True)}).items():
        grad = model.get_submodule(name).weight.grad
        assert torch.equal(changed[f"{name}.weight"], free.expand_as(grad))
        assert torch.equal(grad != 0, free.expand_as(grad))
    with pytest.raises(ValueError, match="mask names '3'"):
        regrad.apply(model, Mask({"3": FREE}, "weight_grad"))


def test_a_refilled_mask_holds_what_every_pass_of_the_step_masked():
    layer, optimizer = warmed_up()
    mask, before = torch.zeros(3), layer.weight.detach().clone()
    with regrad.apply(layer, Mask(mask, "weight_grad")):
        optimizer.zero_grad()
        for free in torch.eye(3)[:2]:
            mask.copy_(free)
            layer(torch.ones(3)).sum().backward()
        mask.copy_(torch.eye(3)[2])
        optimizer.step()
        assert (layer.weight != before).tolist() == [[True, True, False]] * 2
        assert moved(layer, optimizer) == [[False, False, True]] * 2


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (partial(nn.Linear, 2, 4), (3, 5, 2)),
        (partial(nn.Conv2d, 2, 4, 2), (3, 2, 4, 4)),
        (partial(nn.Conv1d, 2, 4, 2, groups=2), (2, 5)),
        (partial(nn.ConvTranspose1d, 6, 4, 2, groups=2), (3, 6, 4)),
    ],
)
def test_whole_nodes_are_held_where_their_gradient_is_zero(build, shape, by_function):
    layer = build()
    mask = torch.tensor([1.0, 0, 0, 1]).view(4, *[1] * (layer.weight.dim() - 2))
    rule = Mask((lambda ctx: mask.expand_as(ctx.grad_output)) if by_function else mask)
    optimizer = OPTIMIZERS["sgd"](layer.parameters())
    with regrad.apply(layer, rule) as handle:
        assert step(layer, optimizer, torch.randn(shape))["weight"].all()
        handle.hold(optimizer)
        changed = step(layer, optimizer, torch.randn(shape))
    assert changed["bias"].tolist() == [True, False, False, True]
    assert torch.equal(changed["weight"], layer.weight.grad != 0)


def test_what_a_closure_writes_stays():
    layer, optimizer = warmed_up()

    def closure():
        layer.weight.data.mul_(FREE)
        layer(torch.ones(3)).sum().backward()

    with regrad.apply(layer, Mask(FREE, "weight_grad")):
        optimizer.step(closure)
    assert torch.equal(layer.weight != 0, FREE)


def test_a_weight_under_torchs_pruning_is_held_and_another_computed_one_refused():
    layer, x = prune.identity(nn.Linear(3, 2), "weight"), torch.randn(4, 3)
    with regrad.apply(layer, Mask(FREE, "weight_grad")):
        assert torch.equal(step(layer, optim.AdamW(layer.parameters()), x)["weight_orig"], FREE)
    normed = parametrizations.weight_norm(nn.Linear(3, 2))
    with regrad.apply(normed, Mask(FREE, "weight_grad")):
        step(layer, optim.AdamW(layer.parameters()), x)
        with pytest.raises(regrad.Unsupported, match="hold=False"):
            step(normed, optim.AdamW(normed.parameters()), x)


def test_a_dropped_model_is_freed():
    layer, optimizer = warmed_up()
    handle = regrad.apply(layer, Mask(FREE, "weight_grad"))
    handle.schedule(optimizer, lambda step: Mask(FREE, "weight_grad"))
    moved(layer, optimizer)
    alive = weakref.ref(layer), weakref.ref(layer.weight)
    del layer, optimizer, handle
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_a_model_whose_handle_was_dropped_is_still_held():
    layer, optimizer = warmed_up()
    regrad.apply(layer, Mask(FREE, "weight_grad"))
    gc.collect()
    assert moved(layer, optimizer) == FREE.tolist()
