"""One layer's backward pass by each method: `make microbench`. `auto`'s limits come from these."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import regrad
from regrad import TopK
from sweeps import sweep

LAYERS = {
    "3x3, 64 channels": (lambda: nn.Conv2d(64, 64, 3, padding=1), (16, 64, 32, 32)),
    "3x3, 256 channels": (lambda: nn.Conv2d(256, 256, 3, padding=1), (16, 256, 8, 8)),
    "3x3 stem": (lambda: nn.Conv2d(3, 64, 3, padding=1), (16, 3, 32, 32)),
    "1x1": (lambda: nn.Conv2d(256, 1024, 1), (8, 256, 14, 14)),
    "depthwise": (lambda: nn.Conv2d(144, 144, 3, padding=1, groups=144), (8, 144, 56, 56)),
    "linear": (lambda: nn.Linear(2048, 2048), (128, 2048)),
    "linear, 10 rows": (lambda: nn.Linear(784, 500), (10, 784)),
}
SETTINGS = {"dense": (None, None)} | {
    f"{scope} {keep:.2f} {method}": (TopK(keep=keep, scope=scope), method)
    for scope in ("example", "channel")
    for keep in (0.05, 0.25, 0.5)
    for method in ("fused_cpu", "fused_select", "function")
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", sweep(LAYERS, quick=["3x3 stem", "linear, 10 rows"]))
def test_backward(benchmark, name, setting):
    (build, shape), (rule, method) = LAYERS[name], SETTINGS[setting]
    layer = build().to(memory_format=torch.channels_last)
    x = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    with regrad.apply(layer, rule, method=method) if rule else nullcontext():
        output = layer(x)
    grad = torch.randn_like(output)
    benchmark.group = f"{name}, {torch.get_num_threads()} threads, {regrad.cpu_kernel_isa()}"
    dx, dw = benchmark(torch.autograd.grad, output, [x, layer.weight], grad, retain_graph=True)
    # Both gradients follow from one dL/dy, so each gives the same <dL/dy, W·x>.
    by_input, by_weight = (dx * x).double().sum(), (dw * layer.weight).double().sum()
    torch.testing.assert_close(by_input, by_weight, rtol=1e-3, atol=0.05)
