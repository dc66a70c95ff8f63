"""`verify` on Mask, Transform, StraightThrough, Stop and a user's own rule."""

import pytest
import torch
from torch import nn

import regrad
from loop_cases import CASES
from planted import TAP_FAULTS
from regrad import Mask, Stop, StraightThrough, Transform, straight_through
from regrad.methods import METHODS

X = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
GRADIENTS = ["grad_output", "grad_input", "weight_grad", "bias_grad"]


def network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 5))


@pytest.mark.parametrize(("rule", "method"), CASES.values(), ids=CASES)
def test_every_rule_passes_on_every_layer(rule, method):
    report = regrad.verify(network(), rule, X, method=method)
    assert report.ok, report
    whole = isinstance(rule, regrad.CompressSaved)
    assert [layer.name for layer in report.layers] == ([""] if whole else ["0", "4", "6"])


@pytest.mark.parametrize(
    "rule",
    [
        Transform(lambda grad, ctx: grad.sign() + torch.randn_like(grad)),
        Transform(lambda grad, ctx: grad.relu(), "grad_input"),
        StraightThrough(lambda x: (x + torch.rand_like(x)).floor(), "input", clip=1),
        StraightThrough(torch.sign, "output", clip=1),
        Stop(),
    ],
)
def test_any_module_passes_with_functions_that_jump_or_draw(rule):
    report = regrad.verify(network(), rule, X, ["", "1", "2", "3"])
    assert report.ok, report
    assert len(report.layers) == 4


def test_a_tensor_that_a_layer_takes_three_times_is_replayed_as_one():
    block, rule = nn.TransformerEncoderLayer(6, 2, 8), Mask(torch.rand(6), "grad_input")
    report = regrad.verify(block, rule, X[0].clone().requires_grad_(), "self_attn")
    assert report.ok, report


def test_a_layer_that_the_rule_cuts_off_is_still_checked():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6))
    assert [layer.name for layer in regrad.verify(model, Stop("weight"), X).layers] == ["0", "1"]


@pytest.mark.parametrize("fault", TAP_FAULTS)
@pytest.mark.parametrize("on", GRADIENTS)
def test_a_planted_fault_in_a_method_fails(fault, on, monkeypatch):
    monkeypatch.setitem(METHODS, fault, TAP_FAULTS[fault])
    for rule in Mask(lambda ctx: torch.tensor(0.5), on), Transform(lambda g, ctx: g.sign(), on):
        assert regrad.verify(network(), rule, X, "4", "function").ok
        assert "layer '4'" in regrad.verify(network(), rule, X, "4", fault).reason


@pytest.mark.parametrize(
    ("rule", "code", "fault"),
    [
        (Mask(torch.tensor(0.5)), "change", lambda self, grad, ctx: grad * (self.mask != 0)),
        (Stop("input"), "substitute", lambda self, name, x: x),
        (Stop("weight"), "substitute", lambda self, name, x: x.detach() + 0 * x),  # zeros
        (StraightThrough(torch.sign), "substitute", lambda self, name, x: x),
        (StraightThrough(torch.sign), "substitute", lambda self, name, x: self.fn(x)),
        (
            StraightThrough(torch.sign, "input", clip=1),
            "substitute",
            lambda self, name, x: straight_through(self.fn)(x),
        ),
        (
            StraightThrough(torch.sign, "output"),
            "substitute",
            lambda self, name, x: straight_through(self.fn)(x - 0.1),
        ),
    ],
    ids=["mask as bool", "no stop", "zeros", "no fn", "true gradient", "no clip", "other argument"],
)
def test_a_planted_fault_in_a_rule_fails(rule, code, fault, monkeypatch):
    assert regrad.verify(network(), rule, X, "4").ok
    monkeypatch.setattr(type(rule), code, fault)
    assert "layer '4'" in regrad.verify(network(), rule, X, "4").reason
