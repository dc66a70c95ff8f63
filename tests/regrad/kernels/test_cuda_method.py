"""`fused_cuda` in a training step: what it refuses, what it never waits for, and what it skips."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import regrad
from regrad import Sample, TopK
from regrad.kernels import cuda
from regrad.testing import oracle

RULES = [
    TopK(keep=0.25),
    TopK(keep=0.25, scope="map"),
    TopK(keep=0.25, scope="channel"),
    Sample(variance=0.5),
    Sample(0.25, 0.5, scope="position"),
]
every_rule = pytest.mark.parametrize("rule", RULES, ids=str)
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def conv(triton_device):
    """A layer, its input and a dL/dy."""
    with triton_device:
        return nn.Conv2d(3, 8, 2), torch.randn(2, 3, 4, 4), torch.randn(2, 8, 3, 3)


class NoWaiting(TorchDispatchMode):
    """Fails on what makes the host wait for a GPU, also inside regrad's own ops."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.name())
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        assert not waits, f"{func} waits for the device"
        if func.namespace != "regrad":
            return func(*args, **kwargs or {})
        with self:
            backend = torch.DispatchKeySet(torch.DispatchKey.CPU)
            return func.redispatch(backend, *args, **kwargs or {})


@every_rule
def test_a_step_never_waits_for_the_device(rule, conv, monkeypatch):
    from regrad.kernels.cuda import replay

    replay.forget()
    for name in ("tolist", "numpy"):  # these two go past the dispatcher
        monkeypatch.setattr(torch.Tensor, name, None)
    with regrad.apply(conv[0], rule, method="fused_cuda"), NoWaiting() as mode:
        oracle.gradients(*conv)
    assert "aten::new_empty" in mode.seen  # which only the ops' insides call
    assert not {"aten::convolution_backward", "aten::mm"} & mode.seen


def test_the_watch_for_waiting_catches_a_method_that_waits(conv):
    handle = regrad.apply(conv[0], RULES[2], method="function")
    with handle, NoWaiting(), pytest.raises(AssertionError, match="waits for the device"):
        oracle.gradients(*conv)


@pytest.mark.parametrize("rule", [RULES[0], RULES[2], Sample(0.5, scope="position")], ids=str)
def test_verify_replays_the_selection(rule, triton_device):
    layer, x = nn.Linear(5, 8, device=triton_device), torch.randn(6, 5, device=triton_device)
    report = regrad.verify(layer, rule, x, method="fused_cuda")
    assert report.ok and report.layers[0].method == "fused_cuda"


def test_dropped_channels_and_rows_are_never_read(triton_device):
    with triton_device:
        layer, x, grad = nn.Linear(5, 4), torch.randn(3, 5), torch.randn(3, 4)
    grad[0] = grad[:, 0] = 0
    x[0] = torch.nan
    with regrad.apply(layer, Sample(1, scope="position"), method="fused_cuda"):
        assert oracle.gradients(layer, x, grad)["weight"].isfinite().all()
    layer.weight.data[0] = torch.nan
    with regrad.apply(layer, TopK(k=3, scope="channel"), method="fused_cuda"):
        assert oracle.gradients(layer, x, grad)["input"].isfinite().all()


@pytest.mark.parametrize("rule", [RULES[2], RULES[4]], ids=str)
@pytest.mark.parametrize("wanted", ["weight", "bias"])
def test_frozen_tensors_get_no_gradient(rule, wanted, triton_device):
    layer, x = nn.Linear(5, 8, device=triton_device), torch.randn(6, 5, device=triton_device)
    layer.requires_grad_(False).get_parameter(wanted).requires_grad_()
    grad, found = torch.randn(6, 8, device=triton_device), []
    for method in ("fused_cuda", "function"):
        torch.manual_seed(1)
        with regrad.apply(layer, rule, method=method):
            found.append(torch.autograd.grad(layer(x), layer.get_parameter(wanted), grad))
    torch.testing.assert_close(*found)


def test_autocast_gives_gradients_in_the_parameters_dtype(conv):
    layer, x, grad = conv
    found = []
    for method in ("fused_cuda", "function"):
        with regrad.apply(layer, RULES[2], method=method):
            with torch.autocast(x.device.type, torch.float16):
                output = layer(x)
            found.append(torch.autograd.grad(output, layer.weight, grad.half())[0])
    assert found[0].dtype == torch.float32
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("conv_switch", [True, False])
def test_tf32_follows_torchs_switch_for_the_kind_of_layer(conv, monkeypatch, request, conv_switch):
    from regrad.kernels.cuda import replay, tiles

    replay.forget()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", conv_switch)
    matmul = torch.backends.cuda.matmul  # monkeypatch cannot restore this one
    request.addfinalizer(partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    matmul.allow_tf32 = not conv_switch
    product, precisions = tiles.product, []

    def watched(*args, **kwargs):
        precisions.append((settings := product(*args, **kwargs))["PRECISION"] == "tf32")
        return settings

    monkeypatch.setattr(tiles, "product", watched)
    layer, x, _ = conv
    for each in (layer, nn.Linear(4, 2, device=x.device)):
        with regrad.apply(each, RULES[2], method="fused_cuda"):
            each(x).sum().backward()
    assert precisions == [conv_switch, not conv_switch]


def test_second_derivatives_are_refused(conv):
    layer, x, _ = conv
    handle = regrad.apply(layer, RULES[0], method="fused_cuda")
    with handle, pytest.raises(regrad.Unsupported, match="method='function'"):
        torch.autograd.grad(layer(x).sum(), layer.weight, create_graph=True)


def test_a_layer_past_the_limit_is_refused_by_name(conv, monkeypatch):
    from regrad.kernels.cuda import replay

    replay.forget()
    monkeypatch.setattr("regrad.kernels.cuda.tensors.LARGEST_INDEX", 50)
    handle = regrad.apply(nn.ModuleDict({"wide": conv[0]}), RULES[0], method="fused_cuda")
    with handle, pytest.raises(regrad.Unsupported, match=r"layer 'wide'.* up to 50 positions"):
        oracle.gradients(*conv)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_auto_chooses_it_on_a_gpu_where_it_saves_arithmetic(rule, dtype, conv):
    layer, x, _ = (each.to(dtype) for each in conv)
    with regrad.apply(layer, rule) as handle:
        output = layer(x)
    wanted = x.is_cuda and dtype == torch.float16 and rule.scope in ("channel", "position")
    assert (handle.methods[""] == "fused_cuda") == wanted
    (first,) = torch.autograd.grad(output.square().sum(), layer.weight, create_graph=True)
    assert first.requires_grad


def test_a_layer_on_the_cpu_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(regrad.Unsupported, match=r"on cpu.* need a CUDA GPU.*Use hooks"):
        regrad.apply(nn.Linear(2, 2), RULES[0], method="fused_cuda")


@pytest.mark.parametrize(
    ("installed", "capability", "reason"),
    [(None, (9, 0), "pip install triton"), (True, (7, 5), "8.0 or later"), (True, (8, 0), None)],
)
def test_a_gpu_needs_triton_and_tensor_cores(monkeypatch, installed, capability, reason):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(cuda, "find_spec", lambda _: installed)
    monkeypatch.setattr(cuda, "_missing_build_tool", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    refusal = cuda.refusal(torch.device("cuda"), torch.bfloat16)
    assert reason in refusal if reason else refusal is None


def test_triton_is_imported_late_and_the_interpreter_must_be_asked_for_before(triton_device):
    code = """
import os, sys, torch, regrad
os.environ.pop("TRITON_INTERPRET", None)
layer = torch.nn.Linear(2, 2)
regrad.apply(layer, regrad.TopK(k=1), method="function").remove()
assert "triton" not in sys.modules
import triton
os.environ["TRITON_INTERPRET"] = "1"
regrad.apply(layer, regrad.TopK(k=1), method="fused_cuda")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "set it before Python starts" in result.stderr


@on_a_gpu
@every_rule
def test_a_step_can_be_captured_in_a_cuda_graph(rule, conv):
    layer, x, grad = conv
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with regrad.apply(layer, rule, method="fused_cuda"):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            oracle.gradients(*conv)
        with torch.cuda.graph(graph, stream=side):
            captured = oracle.gradients(*conv)
        grad.normal_()
        torch.manual_seed(1)
        graph.replay()
        torch.manual_seed(1)
        torch.testing.assert_close(captured, oracle.gradients(layer, x, grad))


@on_a_gpu
@pytest.mark.parametrize("rule", [RULES[0], RULES[2], Sample(0.125, scope="position")], ids=str)
@pytest.mark.parametrize(
    ("dtype", "tf32"), [(torch.bfloat16, False), (torch.float32, False), (torch.float32, True)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_layer_that_fills_the_gpu(rule, dtype, tf32, stride, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    placement = {"device": "cuda", "dtype": dtype, "memory_format": torch.channels_last}
    layer = nn.Conv2d(192, 320, 3, stride, 1).to(**placement)
    x = torch.randn(64, 192, 28, 28).to(**placement).requires_grad_()
    report = regrad.verify(layer, rule, x, method="fused_cuda")
    assert report.ok, report


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_kernels_run_on_the_tensors_device():
    from regrad.kernels.cuda import ops

    grad = torch.tensor([[1.0, 3, 2]], device="cuda:1")
    assert ops.top_channels(grad, 1).tolist() == [1, 0, 2]
