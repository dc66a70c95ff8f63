"""What each method computes and keeps, seen from the ops that reach torch."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import regrad
from regrad import PrunedWeights, Sample, TopK


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func.overloadpacket.__name__] = args
        return func(*args, **(kwargs or {}))


def backward_ops(layer, x):
    output = layer(x)
    with Ops() as ops:
        output.backward(torch.randn_like(output))
    return ops.seen


def backward_flops(layer, x):
    output = layer(x)
    with FlopCounterMode(display=False) as counter:
        output.backward(torch.randn_like(output))
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 16), (4, 8)),
        (nn.Conv2d(8, 16, 3), (2, 8, 6, 6)),
        (nn.ConvTranspose1d(8, 16, 3), (2, 8, 6)),
    ],
)
def test_function_does_a_quarter_of_the_work_for_a_quarter_of_the_channels(layer, shape):
    x = torch.randn(shape, requires_grad=True)
    dense = backward_flops(layer, x)
    with regrad.apply(layer, TopK(keep=0.25, scope="channel"), method="function"):
        assert backward_flops(layer, x) == dense / 4 > 0


def test_function_skips_the_work_of_dropped_rows():
    layer, x = nn.Linear(8, 16), torch.randn(200, 8, requires_grad=True)
    dense = backward_flops(layer, x)
    with regrad.apply(layer, Sample(0.25, scope="position"), method="function"):
        assert backward_flops(layer, x) == pytest.approx(dense / 4, rel=0.03)


def test_function_leaves_out_the_dropped_channels_of_a_depthwise_layer():
    layer = nn.Conv2d(16, 16, 3, groups=16)
    with regrad.apply(layer, TopK(k=3, scope="channel"), method="function"):
        grad, x, *_ = backward_ops(layer, torch.randn(2, 16, 6, 6))["convolution_backward"]
    assert grad.shape[1] == x.shape[1] == 3


@pytest.mark.parametrize("scope", ["example", "map", "channel"])
def test_the_kernel_uses_no_topk_mask_or_stock_backward(scope):
    layer = nn.Conv2d(8, 16, 3)
    with regrad.apply(layer, TopK(keep=0.1, scope=scope), method="fused_cpu"):
        seen = backward_ops(layer, torch.randn(2, 8, 6, 6, requires_grad=True))
    assert not {"topk", "where", "mul", "convolution_backward"} & set(seen)


def test_auto_selects_with_the_kernel_on_a_grouped_layer_that_keeps_much():
    layer = nn.Conv2d(8, 8, 3, groups=8)
    with regrad.apply(layer, TopK(keep=0.3)):
        seen = backward_ops(layer, torch.randn(2, 8, 6, 6))
    assert "convolution_backward" in seen
    assert "topk" not in seen


@pytest.mark.parametrize("method", ["hooks", "function", "fused_select"])
def test_only_needed_gradients_are_computed(method):
    layer, x = nn.Conv2d(3, 4, 3, bias=False), torch.randn(2, 3, 6, 6)
    with regrad.apply(layer, TopK(keep=0.1), method=method):
        assert backward_ops(layer, x)["convolution_backward"][-1] == [False, True, False]
        layer.requires_grad_(False)
        x.requires_grad_()
        assert backward_ops(layer, x)["convolution_backward"][-1] == [True, False, False]


@pytest.mark.parametrize(
    ("rule", "method"),
    [(TopK(keep=0.1), method) for method in ("hooks", "function", "fused_cpu")]
    + [(PrunedWeights(0.5), method) for method in ("hooks", "function", "saved_tensors")],
)
def test_backward_frees_the_saved_input_while_the_loss_lives_on(rule, method):
    layer = nn.Conv2d(3, 4, 3)
    with regrad.apply(layer, rule, method=method):
        x = torch.randn(2, 3, 6, 6, requires_grad=True) + 1
        storage = weakref.ref(x.untyped_storage())
        loss = layer(x).sum()
        del x
        assert storage() is not None
        loss.backward()
    assert storage() is None
