"""Where `auto` multiplies in 8 bits, and where it runs the stock layer."""

from functools import partial

import pytest
import torch
from torch import nn

import regrad
from int8_cases import gradients
from loop_cases import IN_8_BITS
from regrad import Int8
from regrad.kernels.int8 import cpu
from regrad.methods import int8_ranking
from regrad.testing.cases import make_case


class OwnMap(nn.Conv2d):
    def forward(self, x):
        return self.function(x, self.weight, self.bias, padding=1)


@pytest.mark.parametrize("case", ["conv", "depthwise", "transposed2d", "conv3d"])
def test_auto_runs_the_stock_layer_where_8_bits_cannot_pay(case):
    layer, x, grad = make_case(case)
    dense = layer(x), *gradients(layer, x, grad)
    with regrad.apply(layer, Int8("both"), "") as handle:
        torch.testing.assert_close((layer(x), *gradients(layer, x, grad)), dense, rtol=0, atol=0)
        assert handle.methods == {"": "exact"}
    assert regrad.verify(layer, Int8("both"), x, "", handle.methods).ok


@pytest.mark.parametrize(
    ("layer", "shape", "method", "why"),
    [
        (nn.Linear(512, 512), (128, 512), "fused_cpu", "multiplies in 8 bits"),
        (nn.Linear(512, 512), (64, 512), "exact", "too small"),
        (nn.Linear(32, 64), (32768, 32), "exact", "too narrow"),
        (nn.Conv2d(64, 64, 3, padding=1), (4, 64, 16, 16), "fused_cpu", "multiplies in 8 bits"),
        (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 32, 32), "exact", "too few examples"),
    ],
)
def test_auto_chooses_by_shape_and_says_why(layer, shape, method, why):
    if method == "fused_cpu" and cpu.isa() == "generic":
        method, why = "exact", "no fast 8-bit products"
    with regrad.apply(layer, Int8()) as handle:
        layer(torch.zeros(shape))
        assert handle.methods == {"": method} and why in repr(handle)


@pytest.mark.parametrize(
    ("function", "channels"),
    [(nn.functional.conv_transpose2d, 64), (partial(nn.functional.conv2d, groups=2), 128)],
    ids=["transposed", "grouped"],
)
def test_the_call_decides_and_not_the_layers_settings(function, channels):
    layer, x = OwnMap(64, 64, 3), torch.randn(4, channels, 16, 16)
    layer.function, grad = function, torch.randn(4, 64, 16, 16)
    dense = gradients(layer, x, grad)
    with regrad.apply(layer, Int8()) as handle:
        layer.function = nn.functional.conv2d
        layer(x[:, :64])
        layer.function = function
        torch.testing.assert_close(gradients(layer, x, grad), dense, rtol=0, atol=0)
        assert handle.methods == {"": "exact"} and "grouped or transposed" in repr(handle)
    for method in IN_8_BITS:
        handle = regrad.apply(layer, Int8(), method=method)
        with handle, pytest.raises(regrad.Unsupported, match="grouped or transposed"):
            layer(x)


def test_a_sparse_input_takes_the_stock_layer():
    layer, x = nn.Linear(512, 512), torch.eye(128, 512)
    (dense,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    with regrad.apply(layer, Int8("both")) as handle:
        layer(x)
        layer(x.to_sparse()).square().sum().backward()
        assert handle.methods == {"": "exact"}
    torch.testing.assert_close(layer.weight.grad, dense)
    handle = regrad.apply(layer, Int8(), method="function")
    with handle, pytest.raises(regrad.Unsupported, match="plain strided"):
        layer(x.to_sparse())


@pytest.mark.parametrize(
    ("feature", "autocast", "layer", "shape", "chosen_with_it"),
    [
        ("has_avx512_vnni", False, nn.Linear(64, 64), (8192, 64), True),
        ("has_avx512_bfloat16", True, nn.Linear(64, 256), (4096, 64), False),
        ("has_avx512_bfloat16", True, nn.Linear(1024, 1024), (64, 1024), False),
        ("has_avx512_bfloat16", True, nn.Linear(256, 256), (512, 256), False),
        ("has_avx512_bfloat16", True, nn.Conv2d(64, 64, 3), (3, 64, 32, 32), False),
        ("has_amx", True, nn.Linear(512, 512), (256, 512), False),
    ],
)
def test_autos_limits_follow_the_cpu(monkeypatch, feature, autocast, layer, shape, chosen_with_it):
    assert isinstance(getattr(int8_ranking, feature)(), bool)
    monkeypatch.setattr(cpu, "isa", lambda: "AVX2")
    for present in False, True:
        for name in "has_amx", "has_avx512_bfloat16", "has_avx512_vnni":
            monkeypatch.setattr(int8_ranking, name, partial(bool, present and name == feature))
        with regrad.apply(layer, Int8()) as handle, torch.autocast("cpu", enabled=autocast):
            layer(torch.zeros(shape))
            assert handle.methods == {"": "fused_cpu" if present == chosen_with_it else "exact"}


def test_auto_leaves_bfloat16_to_amx_and_a_slow_build_alone(monkeypatch):
    monkeypatch.setattr(int8_ranking, "has_amx", lambda: True)
    monkeypatch.setattr(cpu, "isa", lambda: "generic")
    assert "AMX" in repr(regrad.apply(nn.Linear(128, 128).bfloat16(), Int8()))
    assert "no fast 8-bit" in repr(regrad.apply(nn.Linear(128, 128), Int8()))
