"""`apply` with a list, against one `apply` for each rule."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import regrad
from regrad import CompressSaved, Mask, PrunedWeights, Sample, Stop, StraightThrough, TopK

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
TOP, PRUNED, SIGN = TopK(k=2), PrunedWeights(0.5), StraightThrough(torch.sign)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def gradients(model):
    torch.manual_seed(1)
    return torch.autograd.grad(model(X).square().sum(), list(model.parameters()))


def check_acts_as(model, *pairs):
    wanted = network()
    with ExitStack() as handles:
        for rule, layers in pairs:
            handles.enter_context(regrad.apply(wanted, rule, layers))
        torch.testing.assert_close(gradients(model), gradients(wanted), rtol=0, atol=0)


def test_each_rule_gets_its_own_layers_or_its_own_default():
    model, rules = network(), [TOP, CompressSaved(), SIGN]
    with regrad.apply(model, [*rules[:2], (SIGN, "2")]) as handle:
        assert isinstance(handle, regrad.Handle)
        assert (handle.rule, list(handle.methods)) == (rules, ["0", "2", ""])
        check_acts_as(model, (TOP, None), (rules[1], None), (SIGN, "2"))
        assert all(str(rule) in str(handle) for rule in rules)
    check_acts_as(model)
    assert "forward" not in {key for module in model.modules() for key in vars(module)}
    with regrad.apply(model, [TOP, (Sample(0.5), "2")], layers="0"):
        check_acts_as(model, (TOP, "0"), (Sample(0.5), "2"))


@pytest.mark.parametrize("layers", [None, ["0", "2"]])
def test_methods_can_be_named_again(layers):
    rules = [(CompressSaved(), layers), (TOP, "0")]
    methods = regrad.apply(network(), rules, method="hooks").methods
    assert methods["0"] == "hooks"
    assert regrad.apply(network(), rules, method=methods).methods == methods


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ([TOP, (Sample(0.5), "2")], regrad.Unsupported, "cannot share layer '2'.*own layers"),
        ([TOP, (PRUNED, "1")], regrad.Unsupported, "is a Tanh"),
        ([TOP, (PRUNED, "nowhere")], ValueError, "nowhere"),
        ([TOP, "0"], TypeError, "must be a rule"),
        ([(TOP, PRUNED)], TypeError, "must be a rule"),
    ],
)
def test_after_an_error_even_a_carried_rule_is_as_it_was(rules, error, message):
    regrad.apply(original := network(), SIGN)
    model = copy.deepcopy(original)
    with pytest.raises(error, match=message):
        regrad.apply(model, rules)
    check_acts_as(model, (SIGN, None))


def test_a_swap_is_all_or_nothing_and_rules_may_change_places():
    handle = regrad.apply(model := network(), [TOP, PRUNED])
    for rules in [Stop(), TOP, PRUNED], [TopK(k=1), Sample(0.5)], [TopK(k=1), None], TOP:
        with pytest.raises((regrad.Unsupported, TypeError, ValueError)):
            handle.rule = rules
        handle.pause()
        handle.resume()
        assert handle.rule == [TOP, PRUNED]
        check_acts_as(model, (TOP, None), (PRUNED, None))
    handle.rule = [PrunedWeights(0.25), TopK(k=1)]
    check_acts_as(model, (TopK(k=1), None), (PrunedWeights(0.25), None))


def test_a_schedule_swaps_and_pauses_each_rule_until_the_handle_is_removed():
    handle = regrad.apply(model := network(), [TOP, (SIGN, "0")])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    handle.schedule(optimizer, [None, [None, SIGN], [TopK(k=1), None]].__getitem__)
    assert handle.paused
    check_acts_as(model)
    optimizer.step()
    assert not handle.paused
    check_acts_as(model, (SIGN, "0"))
    optimizer.step()
    check_acts_as(model, (TopK(k=1), None))
    handle.remove()
    optimizer.step()
    with pytest.raises(RuntimeError, match="removed"):
        handle.resume()


def test_hold_takes_each_mask_and_needs_one():
    rows = Mask(lambda ctx: torch.arange(6.0)[:, None], "weight_grad")
    handle = regrad.apply(model := network(), [(rows, "0"), TOP, (rows, "2")])
    handle.hold(optimizer := torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1))
    model(X).sum().backward()
    optimizer.step()
    for after, before in zip(model[::2], network()[::2], strict=True):
        assert (after.weight == before.weight).all(1).tolist() == [True] + [False] * 5
    with pytest.raises(ValueError, match="hold needs a Mask"):
        regrad.apply(network(), [TOP, PRUNED]).hold(optimizer)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_what_changes_the_forward_pass(copied):
    model = network()
    model.handle = regrad.apply(model, [TOP, SIGN])
    twin = copied(model)
    assert (twin.handle.methods, str(twin.handle).count("(removed)")) == ({}, 2)
    twin.handle.remove()
    check_acts_as(twin, (SIGN, None))
    check_acts_as(model, (TOP, None), (SIGN, None))


def test_an_empty_list_changes_nothing():
    with regrad.apply(model := network(), []) as handle:
        handle.pause()
        assert (handle.rule, handle.methods, handle.paused) == ([], {}, True)
        check_acts_as(model)
