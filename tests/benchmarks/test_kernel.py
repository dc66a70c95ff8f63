"""The kernel's arithmetic rate on the entries that it keeps, beside the stock backward pass's."""

import pytest
import torch

from regrad.kernels import cpu


@pytest.mark.parametrize("keep", [None, 0.05, 0.1, 0.25], ids=lambda keep: f"{keep or 'dense'}")
@pytest.mark.parametrize(("channels", "side"), [(64, 32), (128, 16), (256, 8), (512, 4)])
def test_resnet18_layer(benchmark, channels, side, keep):
    last = torch.channels_last
    x, grad = (torch.randn(64, channels, side, side).to(memory_format=last) for _ in range(2))
    weight = torch.randn(channels, channels, 3, 3).to(memory_format=last)
    window, needs = cpu.Window((1, 1), (1, 1), (1, 1)), [True, True, False]

    def dense():
        stock = torch.ops.aten.convolution_backward
        return stock(grad, x, weight, None, *window[:3], False, (0, 0), 1, needs)

    def sparse():
        entries = cpu.top_k(grad, round(keep * grad[0].numel()), "example")
        return cpu.sparse_backward(entries, x, weight, window, needs)

    benchmark.group = f"3x3, {channels} channels, {side} px, batch 64"
    benchmark.extra_info["flop"] = 4 * grad.numel() * (keep or 1) * weight[0].numel()
    dx, dw, _ = benchmark(sparse if keep else dense)
    # Both gradients follow from one dL/dy, so each gives the same <dL/dy, W·x>.
    by_input, by_weight = (dx * x).double().sum(), (dw * weight).double().sum()
    torch.testing.assert_close(by_input, by_weight, rtol=1e-3, atol=1)
