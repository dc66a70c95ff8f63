"""Every rule × method × layer, in both layouts: equal to float64 dense autograd, or refused."""

import pytest
import torch
from torch import nn

import regrad
from regrad.testing import MethodContract
from sweeps import sweep


class TestBuiltInMethods(MethodContract):
    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            quick = "linear on sequences", "conv strided", "depthwise", "conv1d", "transposed2d"
            metafunc.parametrize("case", sweep(self.layers, quick=quick))

    @pytest.fixture(params=[name for name in regrad.method_names() if name != "exact"])
    def method_name(self, request):
        return request.param

    @pytest.fixture
    def method_device(self, method_name, request, monkeypatch):
        if method_name != "fused_cuda":
            return torch.device("cpu")
        device = request.getfixturevalue("triton_device")
        if device.type == "cpu":  # the interpreter pays by the tile; kernels' tests use small ones
            monkeypatch.setattr("regrad.kernels.cuda.tiles.SIDE", 512)
            monkeypatch.setattr("regrad.kernels.cuda.tiles.DEPTH_BYTES", 4096)
        return device

    def takes(self, method, rule, layer):
        if isinstance(rule, regrad.PrunedWeights):
            return method in ("hooks", "function", "saved_tensors", "auto")
        plain = isinstance(layer, nn.Linear | nn.Conv2d)
        if method == "fused_cuda":
            interpreted_bfloat16 = layer.weight.is_cpu and layer.weight.dtype == torch.bfloat16
            return plain and getattr(layer, "groups", 1) == 1 and not interpreted_bfloat16
        return {"saved_tensors": False, "fused_cpu": plain}.get(method, True)


def test_fused_cuda_says_why_the_interpreter_takes_no_bfloat16(triton_device):
    if triton_device.type != "cpu":
        pytest.skip("the kernels run on a GPU")
    with pytest.raises(regrad.Unsupported, match="interpreter multiplies bfloat16"):
        regrad.apply(nn.Conv2d(6, 10, 3).bfloat16(), regrad.TopK(keep=0.2), method="fused_cuda")
