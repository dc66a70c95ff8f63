"""What each op stores, and that its backward pass reads it rightly, whole or in slices."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrad
from regrad import CompressSaved
from regrad.compression import graph, packed
from saving import Code, assert_same, cosine, saved_bytes, small_cnn, step

IMAGES = (6, 4, 16, 16)
# The model, its input's shape, and the bits that it may store for each value of the input.
LOSSLESS = {
    "relu": (nn.ReLU(), IMAGES, 1),
    "relu in place": (nn.ReLU(inplace=True), IMAGES, 1),
    "relu6": (Code(lambda x: F.relu6(4 * x, inplace=True)), IMAGES, 1),
    "hardtanh": (nn.Hardtanh(), IMAGES, 1),
    "leaky relu": (nn.LeakyReLU(), IMAGES, 1),
    "leaky relu in place": (nn.LeakyReLU(inplace=True), IMAGES, 1),
    "dropout": (nn.Dropout(0.3), IMAGES, 1),
    "dropout as on a GPU": (Code(lambda x: torch.native_dropout(x, 0.3, True)[0]), IMAGES, 1),
    "max pool": (nn.MaxPool2d(2), IMAGES, 2),
    "max pool, uneven": (nn.MaxPool2d((3, 2), (2, 2), 1, (2, 1), ceil_mode=True), IMAGES, 2.5),
    "max pool, wide": (nn.MaxPool2d(3, 2, 1), (2, 2, 4, 200), 4),
    "max pool, no batch": (nn.MaxPool2d(2), (8, 32, 32), 2),
    "max pool 1d": (nn.MaxPool1d(2), (8, 4, 64), 4),
    "max pool 3d": (nn.MaxPool3d(2), (4, 2, 4, 8, 8), 1),
    "average pool": (nn.AvgPool2d(3, 2, 1), IMAGES, 0),
    "adaptive pool": (nn.AdaptiveAvgPool2d(3), IMAGES, 0),
    "frozen batch norm": (nn.BatchNorm2d(4).eval().requires_grad_(False), IMAGES, 0),
    "frozen convolution": (nn.Conv2d(4, 2, 3).requires_grad_(False), IMAGES, 0),
}
LOSSY = {
    "linear": lambda: nn.Linear(16, 4),
    "linear without bias": lambda: nn.Linear(16, 4, bias=False),
    "convolution": lambda: nn.Conv2d(4, 4, 1, groups=2),
    "strided convolution": lambda: nn.Conv2d(4, 2, 3, 2, 1, padding_mode="zeros", bias=False),
    "transposed convolution": lambda: nn.ConvTranspose2d(4, 2, 2, 2),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "batch norm in eval mode": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm, bare": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer norm": lambda: nn.LayerNorm(16),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": lambda: Code(lambda x: x.tanh() + 1),
    "softmax": lambda: Code(lambda x: x.softmax(-1) + 1),
    "square": lambda: Code(lambda x: x * x),
    "product with its transpose": lambda: Code(lambda x: x.flatten(0, 1) @ x.flatten(0, 1).mT),
}
both_layouts = pytest.mark.parametrize("channels_last", [False, True])


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(packed, "CPU_SLICE", 1024)


def laid_out(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


@pytest.mark.parametrize(("model", "shape", "bits"), LOSSLESS.values(), ids=LOSSLESS)
@pytest.mark.parametrize("method", ["saved_tensors", "fused_cpu"])
@both_layouts
def test_a_lossless_form_gives_the_dense_gradient(model, shape, bits, method, channels_last):
    x = laid_out(torch.randn(shape).round(decimals=1), channels_last)  # with zeros and ties
    dense = step(model, x)
    with regrad.apply(model, CompressSaved(bits=2), method=method):
        torch.testing.assert_close(step(model, x), dense, rtol=0, atol=1e-6)
        assert 8 * saved_bytes(model, x) <= bits * x.numel()


@pytest.mark.parametrize("build", LOSSY.values(), ids=LOSSY)
@both_layouts
def test_an_activation_is_stored_once_in_eight_bits(build, channels_last):
    model, x = build(), laid_out(3 * torch.randn(IMAGES) + 1, channels_last)
    dense = step(model, x)
    with regrad.apply(model, CompressSaved(bits=8)):
        found = step(model, x)
        copies = 2 if channels_last and build is LOSSY["product with its transpose"] else 1
        assert copies * x.numel() < saved_bytes(model, x) < (copies + 0.6) * x.numel()
    for ours, true in zip(found, dense, strict=True):
        assert (ours - true).norm() <= 0.04 * true.norm()
    assert regrad.verify(model, CompressSaved(bits=8), x.requires_grad_()).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rule", [CompressSaved(bits=4), CompressSaved(keep=0.5)], ids=str)
def test_other_dtypes_pass_the_check(dtype, rule):
    report = regrad.verify(small_cnn().to(dtype), rule, torch.randn(8, 3, 12, 12, dtype=dtype))
    assert report.ok, report
    assert report.cosine > 0.9


@pytest.mark.parametrize("model", [nn.BatchNorm2d(4), nn.GroupNorm(4, 4), nn.LayerNorm(16)])
def test_a_quiet_channel_of_a_norm_takes_no_error_from_its_loud_neighbours(model):
    scales = torch.tensor([100, 1e-2, 1, 1]).view(4, 1, 1)
    x = torch.randn(6, 4, 2, 16) * scales + 5
    dense = step(model, x)
    with regrad.apply(model, CompressSaved(bits=4)):
        assert cosine(step(model, x), dense) > 0.99


@pytest.mark.parametrize(
    "fn", [torch.log, torch.sqrt, torch.exp, lambda x: 1 / x, lambda x: x.amax(1), torch.abs]
)
def test_an_op_that_is_not_listed_keeps_its_tensors_whole(fn):
    model, x = Code(lambda x: fn(x) + 1), torch.rand(IMAGES)
    dense = step(model, x)
    with regrad.apply(model, CompressSaved(bits=2)):
        assert_same(step(model, x), dense)


def test_relu_lets_a_nan_through_as_dense_autograd_does():
    model, x = nn.ReLU(), torch.tensor([math.nan, math.inf, -math.inf, 0, 1e-45])
    dense = step(model, x)
    with regrad.apply(model, CompressSaved()):
        assert_same(step(model, x), dense)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x.T, lambda x: x[:1].expand(64, -1), lambda x: x[:0]]
)
def test_views_with_gaps_repeats_or_no_values(view):
    x = torch.randn(64, 64)
    model = Code(lambda x, layer: layer(view(x)).relu(), nn.Linear(view(x).shape[1], 3))
    dense = step(model, x)
    with regrad.apply(model, CompressSaved(bits=8)):
        torch.testing.assert_close(step(model, x), dense, rtol=0, atol=0.3)


def test_a_transformer_layer_is_reached_inside_its_attention():
    model, x = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True), torch.randn(4, 16, 32)
    dense, dense_bytes = step(model, x), saved_bytes(model, x)
    with regrad.apply(model, CompressSaved(bits=4)):
        found = step(model, x)
        assert saved_bytes(model, x) < dense_bytes / 6
    assert torch.equal(found[0], dense[0])
    assert cosine(found, dense) > 0.97


def test_a_torch_that_does_not_show_what_was_packed_gives_the_same(monkeypatch):
    model, x = small_cnn(), torch.randn(8, 3, 12, 12)
    with regrad.apply(model, CompressSaved(bits=4)):
        wanted = step(model, x), saved_bytes(model, x)
        monkeypatch.setattr(graph, "SHOWS_PACKED", False)
        assert_same((step(model, x), saved_bytes(model, x)), wanted)
