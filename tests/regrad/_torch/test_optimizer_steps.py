"""Holding and schedules under wrappers of optimizers, for which torch fires no hooks."""

import copy
import sys

import pytest
import torch
from torch import nn, optim

import regrad
from regrad import Mask

FREE = torch.tensor([[True, False, True], [False, False, True]])


class Shrinking:
    """No subclass of Optimizer. It writes the weights after the step that it wraps."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.9)


def lookahead(inner):
    return pytest.importorskip("timm.optim").Lookahead(inner, k=2)


def scheduled_lookahead(inner):
    optim.lr_scheduler.StepLR(wrapper := lookahead(inner), 1)
    return wrapper


def sgd(layer):
    return optim.SGD(layer.parameters(), 0.01, momentum=0.9, weight_decay=0.1)


def train(layer, optimizer, steps=1):
    before = layer.weight.detach().clone()
    for _ in range(steps):
        layer.zero_grad()
        layer(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    return layer.weight != before


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "wrap", [Shrinking, lookahead, scheduled_lookahead, lambda inner: Shrinking(lookahead(inner))]
)
def test_a_wrapper_moves_no_masked_weight_from_its_first_step(wrap, named):
    layer = nn.Linear(3, 2)
    optimizer, steps = wrap(sgd(layer)), []
    train(layer, optimizer, 3)  # the slow weights lag, and the next step goes back to them
    with regrad.apply(layer, Mask(FREE, "weight_grad")) as handle:
        if named:
            handle.schedule(optimizer, lambda step: steps.append(step) or handle.rule)
        for _ in range(3):
            assert torch.equal(train(layer, optimizer), FREE)
            assert sys.getprofile() is None
    assert train(layer, optimizer).all()
    assert steps == [0, 1, 2, 3] * named


def test_lookaheads_sync_moves_no_masked_weight_and_is_no_step():
    layer = nn.Linear(3, 2)
    optimizer, steps = lookahead(sgd(layer)), []
    train(layer, optimizer, 3)
    before = layer.weight.detach().clone()
    with regrad.apply(layer, Mask(FREE, "weight_grad")) as handle:
        handle.schedule(optimizer, lambda step: steps.append(step) or handle.rule)
        optimizer.sync_lookahead()
    assert torch.equal(layer.weight != before, FREE)
    assert steps == [0]


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_step_that_accelerate_skips_to_accumulate_does_not_count(given):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    layer, steps = nn.Linear(3, 2), []
    optimizer = accelerator.prepare(inner := sgd(layer))
    before, columns = layer.weight.detach().clone(), iter([0, 1] * 2)
    rule = Mask(lambda ctx: torch.arange(3) == next(columns), "weight_grad")
    with regrad.apply(layer, rule) as handle:
        handle.hold(optimizer if given == "wrapper" else inner)
        handle.schedule(
            optimizer if given == "wrapper" else inner, lambda step: steps.append(step) or rule
        )
        for _ in range(4):
            with accelerator.accumulate(layer):
                accelerator.backward(layer(torch.randn(3)).sum())
                optimizer.step()
                optimizer.zero_grad()
    assert steps == [0, 1, 2]
    assert (layer.weight != before).tolist() == [[True, True, False]] * 2


def test_a_watched_wrapper_can_be_copied_and_given_an_lr_scheduler():
    layer = nn.Linear(3, 2)
    optimizer, wrapper = lookahead(sgd(layer)), Shrinking(sgd(layer))
    with regrad.apply(layer, Mask(FREE, "weight_grad")) as handle:
        handle.hold(optimizer)
        handle.hold(wrapper)
        optim.lr_scheduler.StepLR(optimizer, 1)
        assert torch.equal(train(layer, optimizer, 4), FREE)
        before = layer.weight.detach().clone()
        assert train(*copy.deepcopy((layer, wrapper))).all()
        assert torch.equal(layer.weight, before)


def test_a_step_that_raised_does_not_undo_later_writes():
    layer = nn.Linear(3, 2)
    optimizer = Shrinking(sgd(layer))
    with regrad.apply(layer, Mask(FREE, "weight_grad")):
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        nn.init.ones_(layer.weight)
        assert torch.equal(train(layer, optimizer), FREE)


def test_under_a_profiler_a_wrapper_must_be_named():
    layer = nn.Linear(3, 2)
    optimizer = Shrinking(sgd(layer))
    with regrad.apply(layer, Mask(FREE, "weight_grad")) as handle:
        sys.setprofile(lambda *_: None)
        try:
            with pytest.raises(regrad.Unsupported, match="under a profiler"):
                train(layer, optimizer)
            handle.hold(optimizer)
            assert torch.equal(train(layer, optimizer), FREE)
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("wrap", [lambda inner: inner, Shrinking], ids=["plain", "wrapped"])
def test_a_compiled_step_is_held(wrap):
    layer = nn.Linear(3, 2)
    optimizer = wrap(optim.AdamW(layer.parameters()))
    step, before = torch.compile(lambda: optimizer.step(), backend="eager"), layer.weight.clone()
    with regrad.apply(layer, Mask(FREE, "weight_grad")):
        for _ in range(2):
            layer(torch.randn(3)).sum().backward()
            step()
            assert torch.equal(layer.weight != before, FREE)
