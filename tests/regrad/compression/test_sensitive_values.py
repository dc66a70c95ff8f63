"""What backward is very sensitive to keeps its relative accuracy, or stays whole."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import regrad
from regrad import CompressSaved
from regrad.compression import codecs
from saving import Code, assert_same, step

PROBABILITIES = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda z: z.softmax(-1),
    "tanh": lambda z: (1 + (z / 2).tanh()) / 2,
    "complement": lambda z: 1 - z.sigmoid(),
}
# How a probability leaves the model.
WAYS_OUT = {
    "cat": lambda p, _: torch.cat([p[:, :5], p[:, 5:]], 1),
    "cast": lambda p, _: p.double(),
    "gather": lambda p, _: p[torch.arange(len(p))],
    "clamp": lambda p, _: (p + 0).clamp(1e-12),
    "beside a later layer": lambda p, layer: p + 0 * layer(torch.ones_like(p)),
    "also into a layer": lambda p, layer: p + 0 * layer(p),
}
every_lossy_rule = pytest.mark.parametrize(
    "rule", [CompressSaved(bits=2), CompressSaved(keep=0.1)], ids=["bits", "keep"]
)


def error_of_log_loss(model, rule, x):
    """The largest of any entry of dL/dx, over the largest entry."""
    labels = torch.arange(len(x)) % x.shape[1]

    def gradient():
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(F.nll_loss(model(leaf + 0).log(), labels), leaf)[0]

    dense = gradient()
    with regrad.apply(model, rule):
        return float((gradient() - dense).abs().max() / dense.abs().max())


def logits():
    return 24 * torch.rand(64, 16) - 12


@pytest.mark.parametrize("probability", PROBABILITIES.values(), ids=PROBABILITIES)
@pytest.mark.parametrize("way_out", WAYS_OUT.values(), ids=WAYS_OUT)
@every_lossy_rule
def test_a_probability_that_a_loss_outside_takes_the_logarithm_of(probability, way_out, rule):
    model = Code(lambda z, layer: way_out(probability(z), layer), nn.Linear(16, 16))
    assert error_of_log_loss(model, rule, logits()) < 0.15


POSITIVE = {
    "product": lambda z: z.sigmoid() * z.roll(1, 1).softmax(1),
    "product of copies": lambda z: (1 - z.sigmoid()) * z.roll(1, 1).exp().clone(),
    "mixture": lambda z: z.softmax(1).clone() @ z[:16].softmax(1).clone(),
    "softplus": F.softplus,
    "elu": lambda z: F.elu(z, inplace=True) + 1,
    "hardsigmoid": lambda z: F.hardsigmoid(z) + 1e-9,
}


@pytest.mark.parametrize("fn", POSITIVE.values(), ids=POSITIVE)
@every_lossy_rule
def test_other_small_positive_outputs(fn, rule):
    assert error_of_log_loss(Code(lambda z: fn(z).clone()), rule, logits()) < 0.2


@pytest.mark.parametrize(
    "steep",
    [
        torch.log,
        torch.rsqrt,
        torch.sqrt,
        lambda x: 1 / x,
        lambda x: x**-2,
        lambda x: x.new_ones(()) / x,
    ],
)
@pytest.mark.parametrize("positive", [lambda x: x * x, F.softplus, torch.sigmoid])
def test_what_goes_into_a_steep_op_before_a_layer_is_exact(steep, positive):
    model = Code(lambda x, layer: layer(steep(positive(x + 0) + 1e-6) + 0), nn.Linear(16, 2))
    dense = step(model, x := logits())
    with regrad.apply(model, CompressSaved(bits=2)):
        found = step(model, x)
    assert list(map(torch.equal, found, dense)) == [True, True, False, True]


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_cancels_what_all_keys_and_values_have_in_common(backend, causal):
    q, k, v = torch.randn(3, 2, 2, 32, 16)
    k, v = (k + 10).requires_grad_(), (v + 3).requires_grad_()
    model = Code(lambda q: F.scaled_dot_product_attention(q, k, v, is_causal=causal) + 0)
    with sdpa_kernel(backend):
        dense = step(model, q)[1]
        with regrad.apply(model, CompressSaved(bits=4)):
            assert (step(model, q)[1] - dense).norm() < 0.25 * dense.norm()


@pytest.mark.parametrize("fn", [torch.sigmoid, torch.tanh, lambda z: z.softmax(0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["saved_tensors", "fused_cpu"])
def test_a_saturated_value_has_no_gradient_and_the_rest_pass_the_check(fn, dtype, method):
    model, x = Code(lambda z: fn(z) + 0), torch.randn(16, 32).to(dtype)
    x[0, :4], x[1, 4:] = 200, -200
    dense = step(model, x)[1]
    with regrad.apply(model, CompressSaved(bits=2), method=method):
        found = step(model, x)[1]
    assert not found[0, :4].any() and not found[1, 4:].any()
    assert 0 < (found - dense).float().norm() < 0.03 * dense.float().norm()
    assert regrad.verify(model, CompressSaved(bits=2), x.requires_grad_(), method=method).ok


def test_verify_fails_a_probability_that_is_decoded_wrongly(monkeypatch):
    decode = codecs.Logits.decode
    monkeypatch.setattr(codecs.Logits, "decode", lambda *a: (decode(*a), a[-1].add_(1e-4)))
    model, x = Code(lambda z: z.sigmoid() + 0), logits().requires_grad_()
    assert "step of its logit" in regrad.verify(model, CompressSaved(bits=4), x).reason


MASKS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "relu6 in place": lambda x: F.relu6(x, inplace=True),
    "hardtanh": lambda x: F.hardtanh(x, -0.1, 0.3),
    "hardtanh, open": lambda x: F.hardtanh(x, 0.1, math.inf),
    "hardtanh, narrow": lambda x: F.hardtanh(x, 0.1, 0.1001),
    "leaky relu": F.leaky_relu,
    "leaky relu in place": lambda x: F.leaky_relu(x, inplace=True),
    "hardsigmoid": F.hardsigmoid,
    "dropout": F.dropout,
    "max pool": lambda x: F.max_pool2d(x, 2, padding=1),
}


@pytest.mark.parametrize("fn", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("odd", [[math.nan], [math.inf, -math.inf], [0.1, -0.1, 0.3, 3, -3, 6]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_lossless_forms_are_exact_on_nan_inf_and_the_bounds(fn, odd, dtype):
    values = torch.tensor([*odd, 0.5], dtype=dtype)
    x, model = values[torch.randint(len(values), (3, 3, 5, 7))], Code(fn)
    for laid_out in x, x.contiguous(memory_format=torch.channels_last):
        dense = step(model, laid_out)
        for method in "auto", "saved_tensors":
            with regrad.apply(model, CompressSaved(), method=method):
                assert_same(step(model, laid_out), dense)
