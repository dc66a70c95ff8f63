"""`verify` passes CompressSaved, and fails each planted fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad import CompressSaved
from regrad.compression import backward, codecs, formulas, packed, scope
from regrad.kernels.packing import cpu, stock
from saving import Code, assert_same, small_cnn

BITS, KEEP = CompressSaved(bits=4), CompressSaved(keep=0.3)
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(packed, "CPU_SLICE", 1024)


def check(rule, method="fused_cpu", **how):
    return regrad.verify(small_cnn(), rule, torch.randn(12, 3, 12, 12), method=method, **how)


@pytest.mark.parametrize("rule", [BITS, KEEP, CompressSaved(), CompressSaved(bits=2)], ids=str)
@pytest.mark.parametrize("method", ["saved_tensors", "fused_cpu"])
@pytest.mark.parametrize("loss", [None, torch.sum])
def test_a_right_method_passes(rule, method, loss):
    report = check(rule, method, loss=loss)
    assert report.ok, report
    assert [(layer.name, layer.method) for layer in report.layers] == [("", method)]
    assert (report.cosine > 0.999999) == (rule == CompressSaved())


def test_chosen_blocks_under_checkpoints_are_checked_and_the_random_state_is_left():
    def forward(x, used, unused):
        return checkpoint(used, x, use_reentrant=False)

    model, x = Code(forward, small_cnn(), nn.ReLU()), torch.randn(4, 3, 12, 12)
    state = torch.get_rng_state()
    report = regrad.verify(model, BITS, x, "layers.*")
    assert (report.ok, report.bypassed) == (True, ["layers.1"])
    assert report.max_error > 0
    assert_same(torch.get_rng_state(), state)


def wrap(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(right, *args))


@pytest.mark.parametrize("noise", [lambda u: u * 0 + 0.5, lambda u: u * 0, lambda u: 0.9 * u])
def test_biased_rounding_fails(monkeypatch, noise):
    wrap(monkeypatch, stock, "_noise", lambda right, *args: noise(right(*args)))
    assert "the rounding is biased" in check(BITS, "saved_tensors").reason


def test_noise_that_repeats_fails(monkeypatch):
    wrap(
        monkeypatch, cpu, "quantize", lambda right, values, bits, _, by: right(values, bits, 7, by)
    )
    assert "the rounding is biased" in check(BITS).reason


def test_a_wrong_decoder_fails(monkeypatch):
    wrap(monkeypatch, cpu, "dequantize", lambda right, *args: (right(*args), args[-2].mul_(1.2)))
    assert "more than a step" in check(BITS).reason


@pytest.mark.parametrize(
    ("kernel", "fault", "reason"),
    [
        ("quantize_columns", lambda right, *args: right(*args[:3], 7), "the rounding is biased"),
        ("dequantize_columns", lambda right, *a: (right(*a), a[-2].mul_(1.2)), "more than a step"),
    ],
)
def test_a_fault_in_the_groups_by_channel_fails(monkeypatch, kernel, fault, reason):
    wrap(monkeypatch, cpu, kernel, fault)
    assert reason in regrad.verify(nn.Linear(8, 8), BITS, torch.randn(64, 8)).reason


def test_keeping_too_few_fails(monkeypatch):
    wrap(monkeypatch, cpu, "prune", lambda right, values, k: right(values, k - 1))
    assert "not the largest" in check(KEEP).reason


def test_a_wrong_mask_fails(monkeypatch):
    wrap(monkeypatch, cpu, "mark", lambda right, values, low, high: right(values, 0.01, high))
    assert "a gradient is off" in check(CompressSaved()).reason


def test_wrong_pooling_indices_fail(monkeypatch):
    wrap(monkeypatch, codecs.Offsets, "decode", lambda right, *a: (right(*a), a[-1].clamp_(min=1)))
    assert "in MaxPool2DWithIndicesBackward0" in check(CompressSaved()).reason


@pytest.mark.parametrize("op", [aten.native_batch_norm_backward, aten.convolution_backward])
@pytest.mark.parametrize("which", [0, 1])
def test_a_backward_pass_in_slices_that_is_slightly_off_fails(monkeypatch, op, which):
    right = backward._IN_SLICES[op.default]

    def off(*args):
        if (found := right(*args)) and found[which] is not None:
            found[which].mul_(1.001)
        return found

    monkeypatch.setitem(backward._IN_SLICES, op.default, off)
    x = torch.randn(12, 3, 12, 12, requires_grad=True)
    monkeypatch.setattr(packed, "CPU_SLICE", 1300)
    assert "a gradient is off" in regrad.verify(small_cnn(), BITS, x).reason


def test_a_changed_output_fails(monkeypatch):
    wrap(monkeypatch, scope.Compressor, "run", lambda right, *args: right(*args) * 1.000001)
    assert "the output is not the dense one" in check(BITS).reason


def test_a_rule_that_is_ignored_fails(monkeypatch):
    monkeypatch.setattr(scope.Compressor, "run", lambda self, layer, forward: forward())
    report = check(BITS)
    assert "nothing was compressed" in report.reason
    assert report.layers[0].idle and not report.ops


def test_a_wrong_formula_fails(monkeypatch):
    wrap(monkeypatch, formulas.Masked, "decode", lambda right, *a: (right(*a), a[-1].mul_(1.1)))
    layers = nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)
    report = regrad.verify(
        nn.Sequential(*layers), BITS, torch.randn(8, 4, 12, 12, requires_grad=True)
    )
    assert "rebuilt from others" in report.reason and not report.layers[0].idle


def test_a_fault_in_a_module_that_a_checkpoint_runs_fails(monkeypatch):
    wrap(monkeypatch, cpu, "mark", lambda right, values, low, high: right(values, 0.5, high))
    model = Code(lambda x, f: checkpoint(f, x, use_reentrant=False), small_cnn())
    assert "a gradient is off" in regrad.verify(model, BITS, torch.randn(4, 3, 12, 12)).reason


def test_the_report_gives_the_change_of_each_op_in_each_module():
    inner = nn.Sequential(nn.Linear(16, 16, bias=False), nn.ReLU())
    model, x = Code(lambda x, inner: F.gelu(inner(x)), inner), torch.randn(120, 16)
    report = regrad.verify(model, BITS, x)
    found = {(op.layer, op.op): op for op in report.ops}
    assert set(found) == {("layers.0.0", "Mm"), ("layers.0.1", "Relu"), ("", "Gelu")}
    assert (found["layers.0.1", "Relu"].bits, found["layers.0.1", "Relu"].error) == (1, 0)
    assert 0 < found["", "Gelu"].error < found["layers.0.0", "Mm"].error
    assert "layers.0.0  Mm" in str(report)

    alone = regrad.verify(inner[0], BITS, x)
    assert alone.ops[0].error == pytest.approx(alone.layers[0].relative_error, rel=1e-3)
