"""The kernel's arithmetic rate on the entries that it keeps, beside the stock backward pass's."""

import pytest
import torch
from torch import nn

from regrad.kernels import cpu
from regrad.testing import oracle


@pytest.mark.parametrize("keep", [None, 0.05, 0.1, 0.25], ids=lambda keep: f"{keep or 'dense'}")
@pytest.mark.parametrize(("channels", "side"), [(64, 32), (128, 16), (256, 8), (512, 4)])
def test_resnet18_layer(benchmark, channels, side, keep):
    last = torch.channels_last
    batch = 4 if benchmark.disabled else 64  # untimed, this is only a check of the gradients
    x, grad = (torch.randn(batch, channels, side, side).to(memory_format=last) for _ in range(2))
    weight = torch.randn(channels, channels, 3, 3).to(memory_format=last)
    window, needs = cpu.ConvSettings((1, 1), (1, 1), (1, 1)), [True, True, False]

    def dense():
        stock = torch.ops.aten.convolution_backward
        return stock(grad, x, weight, None, *window[:3], False, (0, 0), 1, needs)

    def sparse():
        entries = cpu.top_k(grad, round(keep * grad[0].numel()), "example")
        return cpu.sparse_backward(entries, x, weight, window, needs)

    benchmark.group = f"3x3, {channels} channels, {side} px, batch 64"
    benchmark.extra_info["flop"] = 4 * grad.numel() * (keep or 1) * weight[0].numel()
    dx, dw, _ = benchmark(sparse if keep else dense)
    kept = grad if keep is None else oracle.top_k(nn.Conv2d(1, 1, 1), grad, keep=keep)
    wanted = (
        nn.grad.conv2d_input(x.shape, weight, kept, padding=1),
        nn.grad.conv2d_weight(x, weight.shape, kept, padding=1),
    )
    for found, true in zip((dx, dw), wanted, strict=True):
        assert (found - true).norm() < 1e-5 * true.norm()
