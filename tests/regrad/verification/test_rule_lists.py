"""`verify` on a list. The planted faults show only where rules meet: each alone still passes."""

from itertools import combinations

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import CompressSaved, PrunedWeights, Sample, Stop, StraightThrough, TopK, Transform
from regrad.compression.saved import Saved
from regrad.methods import own_backward
from regrad.runtime.kinds import edit, substitute

X = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
NOISE = Transform(lambda grad, ctx: grad + 0.1 * torch.randn_like(grad))
SHIFT = Transform(lambda grad, ctx: grad + 1, "weight_grad")
SIGN = StraightThrough(torch.sign, clip=0.1)
RULES = {
    "noise": NOISE,
    "shift": SHIFT,
    "mask": regrad.Mask(torch.tensor(0.5), "grad_input"),
    "sign": SIGN,
    "round input": StraightThrough(lambda x: (x + torch.rand_like(x)).floor(), "input", clip=1),
    "round output": StraightThrough(torch.round, "output", clip=1),
    "stop": Stop("weight"),
    "topk": TopK(keep=0.25),
    "pruned": PrunedWeights(0.5, p=0.8),
    "compress": CompressSaved(bits=4),
}


def network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5))


@pytest.mark.parametrize("pair", list(combinations(RULES, 2)), ids="+".join)
def test_any_two_rules_pass(pair):
    report = regrad.verify(network(), [RULES[name] for name in pair], X)
    assert report.ok, report
    assert {layer.name for layer in report.layers} - {""} == {"0", "5"}


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu"])
def test_all_kinds_at_once_pass_by_each_method(method):
    rules = [Sample(0.5), *(rule for name, rule in RULES.items() if name not in ("topk", "stop"))]
    report = regrad.verify(network(), rules, X, method=method)
    assert report.ok, report
    assert [layer.method for layer in report.layers if layer.name] == [method] * 2


class Mixed(nn.Module):
    """Attention's projections are used without a call, here under autocast and a checkpoint."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(self.block, x, use_reentrant=False)


@pytest.mark.parametrize(
    "rules", [TopK(keep=0.5), [TopK(keep=0.5), SHIFT, (CompressSaved(bits=4), "block")]]
)
def test_a_call_is_replayed_under_the_autocast_that_it_had(rules):
    report = regrad.verify(Mixed(), rules, X[0])
    assert report.ok, report
    assert "block.self_attn.in_proj" in [layer.name for layer in report.layers]


def test_each_rule_meets_the_gradient_that_the_others_leave():
    seen = []
    watch = Transform(lambda grad, ctx: seen.append(grad) or grad)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    nothing = Transform(lambda grad, ctx: 0 * grad, "grad_input")
    report = regrad.verify(model, [(watch, "0"), (nothing, "1")], X)
    assert report.ok
    assert seen
    assert not any(grad.any() for grad in seen)
    assert [layer.cosine for layer in report.layers] == [0, pytest.approx(1)]


def fails_only_together(rules, **options):
    assert all(regrad.verify(network(), rule, X, **options) for rule in rules)
    return regrad.verify(network(), rules, X, **options).reason


def test_edits_in_the_wrong_order_fail(monkeypatch):
    run = edit.Editing.run
    monkeypatch.setattr(edit.Editing, "run", lambda self, x, *rest: run(self, x[::-1], *rest))
    double = Transform(lambda grad, ctx: 2 * grad, "weight_grad")
    assert "together" in fails_only_together([SHIFT, double])


def test_a_clip_on_the_wrong_side_of_an_edit_fails(monkeypatch):
    monkeypatch.setattr(substitute.Substituting, "depth", 35)
    assert "together" in fails_only_together([SHIFT, SIGN])


def test_an_edit_that_is_lost_beside_a_selection_fails(monkeypatch):
    run = edit.Editing.run

    def lazy(self, requests, call, inner):
        return run(self, requests, call, inner) if call.stock_backward else inner()

    monkeypatch.setattr(edit.Editing, "run", lazy)
    assert "together" in fails_only_together([TopK(keep=0.25), NOISE])


def test_a_method_that_forgets_the_weight_mask_beside_a_selection_fails(monkeypatch):
    run = own_backward.OwnBackward.run

    def forgetful(self, call):
        if call.rule:
            object.__setattr__(call, "weight_mask", None)
        return run(self, call)

    monkeypatch.setattr(own_backward.OwnBackward, "run", forgetful)
    rules = [TopK(keep=0.25), PrunedWeights(0.5)]
    assert "together" in fails_only_together(rules, layers="5", method="function")


def test_a_rule_that_gets_a_wrongly_unpacked_input_fails(monkeypatch):
    unpack, rules = Saved.unpack, [(TopK(keep=0.25), "0"), (CompressSaved(bits=4), "0")]
    assert regrad.verify(network(), rules, X)
    monkeypatch.setattr(Saved, "unpack", lambda self: unpack(self) * (1.01 if self.shrunk else 1))
    assert "in a layer with another rule" in regrad.verify(network(), rules, X).reason


def test_a_rule_that_no_gradient_reaches_does_not_pass_with_the_others():
    (model := network())[0].requires_grad_(False)
    report = regrad.verify(model, [(TopK(k=1), "0"), (NOISE, "5")], X)
    assert "TopK: no gradient passed" in report.reason


def test_an_empty_list_is_refused():
    with pytest.raises(ValueError, match="no rule"):
        regrad.verify(network(), [], X)
