"""`verify` tells a method's fault from torch's own, and a right method from a good gradient."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import regrad
from regrad import CompressSaved, Mask, PrunedWeights, StraightThrough, TopK, Transform
from regrad.methods import METHODS
from regrad.methods.function import Function
from regrad.verification.tolerance import judge, tolerance

UNCHANGED = [TopK(keep=1.0), Mask(torch.ones(())), Transform(lambda grad, _: grad, "weight_grad")]


def name(rule):
    return type(rule).__name__


class Coarse(nn.Linear):
    """Stands in for an op of torch's that is inexact in float32 only, on every machine."""

    def forward(self, x):
        return super().forward(x) * (1.01 if x.dtype == torch.float32 else 1)


@pytest.mark.parametrize(
    "rule", [*UNCHANGED, PrunedWeights(0.5), StraightThrough(torch.sign), regrad.Stop()], ids=name
)
def test_an_error_that_the_layer_has_without_the_rule_is_named_and_passes(rule):
    report = regrad.verify(Coarse(8, 8), rule, torch.randn(4, 8), "")
    assert report.ok, report
    assert report.layers[0].torch_error == pytest.approx(0.01, rel=0.01)
    assert "torch's own op is off by 1.0e-02" in str(report)


@pytest.mark.parametrize("rule", [*UNCHANGED, CompressSaved(bits=8)], ids=name)
def test_long_sums_over_flat_images_pass(rule):
    model = nn.Sequential(nn.Conv2d(3, 16, 3)).to(memory_format=torch.channels_last)
    x = torch.full((32, 3, 64, 64), 0.7)
    assert regrad.verify(model, rule, x, loss=lambda y: y.square().mean()).ok


@pytest.mark.parametrize("rule", [*UNCHANGED, TopK(keep=0.5), CompressSaved(bits=8)], ids=name)
def test_batch_norm_on_strides_that_torch_misreads_passes(rule):
    image = torch.randn(6, 6, 4).permute(2, 0, 1)[None].requires_grad_()
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))
    report = regrad.verify(model, rule, image, "0")
    assert report.ok, report


@pytest.mark.parametrize(
    ("ours", "torchs", "passes"),
    [
        (1e-4, 1e-4, True),
        (-1.5e-4, 1e-4, True),  # another order of summing
        (3e-4, 1e-4, False),
        (-1.5e-5, 9e-6, False),
        (0.5, 0.5, True),  # a bug of torch's
        (0.1, 0.5, False),  # which excuses no other
    ],
)
def test_torchs_error_excuses_only_its_like(ours, torchs, passes):
    true = torch.ones(4, dtype=torch.float64)
    assert judge(true + ours, true, 1e-5, lambda: None, lambda: true + torchs).passed == passes


def test_an_output_with_a_stride_that_batch_norm_misreads_fails(monkeypatch):
    class Viewing(Function):
        def run(self, call):
            output = super().run(call)
            return output.as_strided(output.shape, (8, *output.stride()[1:]))

    monkeypatch.setitem(METHODS, "viewing", Viewing())
    layer, x = nn.Conv2d(3, 8, 3), torch.randn(1, 9, 9, 3).permute(0, 3, 1, 2)
    assert regrad.verify(layer, TopK(keep=1.0), x, method="function").ok
    assert "misreads" in regrad.verify(layer, TopK(keep=1.0), x, method="viewing").reason


@pytest.mark.parametrize(
    ("rule", "far"),
    [
        (TopK(k=1), True),
        (Transform(lambda grad, _: 3 * grad), True),  # the cosine is 1
        (regrad.Stop("weight"), True),
        (TopK(keep=0.9), False),
    ],
)
def test_ok_comes_with_a_word_if_the_gradient_is_far_from_dense(rule, far):
    report = regrad.verify(nn.Linear(32, 64), rule, torch.randn(16, 32))
    assert report.ok
    assert report.far_from_dense == ("far from dense" in str(report)) == far


def test_the_tolerance_follows_fp32_precision(request):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    for switch in cudnn.conv, cudnn.rnn, matmul:
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = "ieee"
    assert tolerance(torch.float32, torch.device("cuda")) == 1e-5
    cudnn.conv.fp32_precision = "tf32"
    assert tolerance(torch.float32, torch.device("cuda")) == 2e-3
    assert tolerance(torch.float32, torch.device("cpu")) == 1e-5


def test_the_reference_does_not_need_fused_attention_in_float64():
    class Attention(nn.Module):
        def forward(self, x):
            if x.dtype == torch.float64 and not torch.backends.cuda.math_sdp_enabled():
                raise RuntimeError("No available kernel")  # as on CUDA
            return nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 2, 4, 8, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert regrad.verify(Attention(), TopK(keep=0.5), x, "").ok


def test_references_run_on_the_cpu_where_a_device_has_no_float64():
    script = Path(__file__).with_name("without_float64.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
