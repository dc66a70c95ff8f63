import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torchvision.models import resnet18

import regrad
from planted import FAULTS
from regrad import PrunedWeights, TopK
from regrad.methods import METHODS
from regrad.methods.function import Function
from regrad.testing import oracle


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),  # the bias before it has a true gradient of zero
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Conv2d(8, 8, 3),
        nn.Flatten(),
        nn.Linear(8 * 16, 10),
    )


X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rule", [TopK(keep=0.1), PrunedWeights(0.5, p=0.5)])
def test_resnet_passes_layer_by_layer(rule):
    report = regrad.verify(resnet18(num_classes=10), rule, torch.randn(4, 3, 32, 32))
    assert report.ok
    assert 0 < report.max_error <= 1e-5
    assert len(report.layers) == 21
    assert "layer4.1.conv2" in str(report)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scope", ["example", "map", "channel"])
def test_a_planted_fault_fails(fault, scope, monkeypatch):
    monkeypatch.setitem(METHODS, fault, FAULTS[fault])
    report = regrad.verify(network(), TopK(keep=0.3, scope=scope), X, "4", method=fault)
    assert not report.ok
    assert report.max_error > 1e-3
    assert "WRONG: layer '4'" in str(report)


@pytest.mark.parametrize("fault", ["flipped_filter", "rule_ignored"])
def test_a_planted_fault_fails_with_pruned_weights(fault, monkeypatch):
    monkeypatch.setitem(METHODS, fault, FAULTS[fault])
    assert not regrad.verify(network(), PrunedWeights(0.1), X, "0", method=fault).ok


def test_an_error_just_past_the_tolerance_fails(monkeypatch):
    class SlightlyOff(Function):
        def backward(self, call, grad, needs):
            return super().backward(call, grad * (1 + 2**-15), needs)

    monkeypatch.setitem(METHODS, "off", SlightlyOff())
    report = regrad.verify(network(), TopK(keep=0.5), X, "6", method="off")
    assert not report.ok
    assert report.max_error == pytest.approx(2**-15, rel=0.05)


def test_a_lost_weight_gradient_fails_in_half_precision(monkeypatch):
    class NoWeightGradient(Function):
        def backward(self, call, grad, needs):
            found = super().backward(call, grad, needs)
            return found._replace(weight=0 * found.weight)

    monkeypatch.setitem(METHODS, "lost", NoWeightGradient())
    layer, x = nn.Conv2d(4, 4, 3).bfloat16(), torch.randn(64, 4, 32, 32).bfloat16()
    assert regrad.verify(layer, TopK(keep=0.25), x, method="function")
    assert not regrad.verify(layer, TopK(keep=0.25), x, method="lost")


def test_a_changed_output_fails(monkeypatch):
    class Shifted(Function):
        def run(self, call):
            return super().run(call) + 0.01

    monkeypatch.setitem(METHODS, "shifted", Shifted())
    assert "the output is off" in regrad.verify(network(), TopK(k=9), X, method="shifted").reason


def test_a_layer_inside_another_chosen_layer():
    assert regrad.verify(nn.Sequential(network()), TopK(keep=0.2), X, ["0", "0.4"]).ok


def test_keeping_everything_is_dense():
    report = regrad.verify(network(), TopK(keep=1), X, method="fused_cpu")
    assert report.ok
    assert all(layer.relative_error < 1e-5 for layer in report.layers)


def test_the_distance_to_dense():
    layer, x, grad = nn.Linear(5, 20), torch.randn(3, 5), torch.randn(3, 20)
    (found,) = regrad.verify(layer, TopK(k=2), x, loss=lambda y: (y * grad).sum()).layers
    sparse, dense = (oracle.top_k(layer, grad, k=2).T @ x).flatten(), (grad.T @ x).flatten()
    assert found.cosine == pytest.approx(float(torch.cosine_similarity(sparse, dense, 0)), 1e-5)
    assert found.relative_error == pytest.approx(
        float((sparse - dense).norm() / dense.norm()), 1e-5
    )


def test_the_model_and_the_random_state_are_left_alone():
    model = network()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert regrad.verify(model, PrunedWeights(0.5, p=0.5), X).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_where_gradients_are_off(mode):
    model = network()
    with mode():
        assert regrad.verify(model, TopK(keep=0.2), X.clone()).ok


def test_nan_never_passes():
    assert not regrad.verify(nn.Linear(2, 2), TopK(k=1), torch.tensor([[1, math.nan]])).ok


def test_any_module_with_the_users_hooks_on_it():
    model = network()
    model[4].register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    model[4].register_forward_hook(lambda _, args, output: output.tanh())
    report = regrad.verify(model, TopK(keep=0.2), X, ["1", "2", "3", "4"])
    assert report.ok
    assert len(report.layers) == 4


def test_bypassed_layers_are_named():
    block = nn.Linear(8, 8)
    block.spare = nn.Linear(8, 8)
    report = regrad.verify(block, TopK(keep=0.2), torch.randn(3, 8))
    assert [layer.name for layer in report.layers] == [""]
    assert report.bypassed == ["spare"]
    assert not regrad.verify(block, TopK(keep=0.2), torch.randn(3, 8), "spare").ok


def test_the_state_of_an_edit_rule_is_left_alone():
    class Counting(regrad.EditRule):
        def __init__(self):
            self.seen = []

        def change(self, grad, ctx):
            self.seen.append(ctx.name)
            return grad / 2

    report = regrad.verify(nn.Linear(8, 4), rule := Counting(), torch.randn(6, 8))
    assert report.ok and report.layers[0].relative_error == pytest.approx(0.5)
    assert rule.seen == []


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.identity(layer, "bias"),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Linear(8, 8)),
    ],
    ids=["pruned bias", "computed bias", "a bias behind the weight"],
)
def test_a_bias_is_told_from_a_weight_however_they_are_computed(change):
    change(layer := nn.Linear(8, 4))
    x = torch.randn(6, 8)
    rule = regrad.Sample(keep=0.5)
    assert rule.exact_bias_grad and regrad.verify(layer, rule, x, [""]).ok
    no_bias_grad = regrad.Transform(lambda grad, ctx: 0 * grad, on="bias_grad")
    assert regrad.verify(layer, no_bias_grad, x, [""]).layers[0].relative_error < 1e-6


def test_a_complex_parameter_counts_towards_the_cosine():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.fc = nn.Parameter(torch.randn(5, dtype=torch.cfloat)), nn.Linear(8, 4)

        def forward(self, x):
            return self.fc(torch.fft.irfft(self.gain * torch.fft.rfft(x)))

    def gradient(model):
        model.zero_grad()
        model(x).square().sum().backward()
        parts = model.gain.grad.real, model.gain.grad.imag, model.fc.weight.grad, model.fc.bias.grad
        return torch.cat([part.flatten() for part in parts])

    model, x, rule = Spectral(), torch.randn(6, 8), TopK(k=1)
    dense = gradient(model)
    with regrad.apply(model, rule, layers="fc"):
        cosine = float(torch.cosine_similarity(gradient(model), dense, dim=0))
    report = regrad.verify(model, rule, x, layers="fc", loss=lambda y: y.square().sum())
    assert report.ok and report.cosine == pytest.approx(cosine, abs=1e-5)
