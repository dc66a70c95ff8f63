"""The kernel on drawn shapes. test_cpu_builds.py runs this file again on other builds."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from regrad import Sample
from regrad.kernels import cpu
from regrad.testing import oracle

SCOPES = st.sampled_from(["example", "map", "channel"])
VALUES = {
    "normal": torch.randn,
    "heavy tails": lambda shape: torch.randn(shape) * (8 * torch.randn(shape)).exp(),
    "ties": lambda shape: torch.randint(-2, 3, shape).float(),
    "constant": lambda shape: torch.tensor(0.1).expand(shape),
    "mostly zero": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.03),
    "denormal": lambda shape: torch.randint(-99, 99, shape) * 1e-44,
    "not finite": lambda shape: torch.tensor([1, 2, -math.inf, math.nan])[torch.randint(4, shape)],
}


def laid_out(tensor, layout):
    if layout == "gaps":
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else tensor


LAYOUTS = st.sampled_from(["first", "last", "gaps"])


def count(shape, scope, keep):
    n = {"example": shape[1:], "map": shape[2:], "channel": shape[1:2]}[scope]
    return max(1, round(keep * math.prod(n)))


def test_this_is_the_build_that_was_asked_for():
    assert cpu.cpu_kernel_isa() in os.environ.get("EXPECTED_ISA", "AVX-512 AVX2 NEON generic")


@settings(max_examples=200)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(1, 40), st.integers(1, 30)),
    SCOPES,
    st.floats(0.001, 1),
    st.sampled_from(list(VALUES)),
    LAYOUTS,
)
def test_selection_equals_a_stable_sort(shape, scope, keep, values, layout):
    torch.manual_seed(sum(shape))
    grad, k = laid_out(VALUES[values](shape), layout), count(shape, scope, keep)
    wanted = grad.where(oracle.top_k_mask(grad, scope, k=k), 0)
    found = cpu.top_k(grad, k, scope).to_dense()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_selection_recovers_from_a_misleading_sample():
    size = 2**14
    grad = torch.rand(1, size)
    grad[0, (torch.arange(1024) * 2654435769 % 2**32) * size >> 32] += 10  # all that it samples
    wanted = grad.where(oracle.top_k_mask(grad, "example", k=4000), 0)
    assert torch.equal(cpu.top_k(grad, 4000, "example").to_dense(), wanted)


@settings(max_examples=200)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 40), st.integers(1, 30), st.integers(1, 20)),
    st.sampled_from(["element", "position"]),
    st.sampled_from(["keep", "variance"]),
    st.floats(0.001, 1),
    st.sampled_from([name for name in VALUES if name != "denormal"]),
    LAYOUTS,
)
def test_sampling_equals_the_rule_on_the_same_draw(shape, scope, knob, amount, values, layout):
    torch.manual_seed(sum(shape))
    grad, rule = laid_out(VALUES[values](shape), layout), Sample(scope=scope, **{knob: amount})
    with torch.random.fork_rng([]):
        wanted = rule.select(grad).input.of(grad)
    found = cpu.sample(grad, *rule.draw(grad), *rule.budgets[0], scope == "position").to_dense()
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0, equal_nan=True)


def test_a_sample_larger_than_expected_is_kept_whole():
    grad = torch.tensor([1.0, -1]).repeat(500).view(1, 1, -1)  # from the top, every step crosses
    starts = torch.full((1, 1), 2**24 - 1, dtype=torch.int32)
    assert torch.equal(cpu.sample(grad, starts, 1, 2**-7).to_dense(), grad * 2**7)


def check_backward(x, weight, window, scope, keep, layout, needs):
    x64, weight64 = x.double().requires_grad_(), weight.double().requires_grad_()
    bias64 = torch.zeros(len(weight), dtype=torch.float64, requires_grad=True)
    output = F.conv2d(x64, weight64, bias64, *window) if window else F.linear(x64, weight64, bias64)
    grad, k = laid_out(torch.randn(output.shape), layout), count(output.shape, scope, keep)
    kept = grad.double() * oracle.top_k_mask(grad, scope, k=k)
    wanted = torch.autograd.grad(output, [x64, weight64, bias64], kept)
    found = cpu.sparse_backward(cpu.top_k(grad, k, scope), x, weight, window, needs)
    assert [gradient is not None for gradient in found] == list(needs)
    asked = [i for i in range(3) if needs[i]]
    oracle.assert_gradients({i: found[i] for i in asked}, {i: wanted[i] for i in asked})


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


NEEDS = st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any)


@settings(max_examples=250)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 40) | st.integers(60, 150), st.integers(1, 20)),
    st.one_of(pairs(1, 12), pairs(30, 70)),
    st.one_of(pairs(1, 1), pairs(3, 3), pairs(1, 7)),
    st.builds(cpu.ConvSettings, pairs(1, 4), pairs(0, 5), pairs(1, 3), st.just(1)),
    SCOPES,
    st.floats(0.01, 1),
    st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
    NEEDS,
)
def test_convolution(counts, size, kernel, window, scope, keep, layouts, needs):
    for side, taps, padding, dilation in zip(size, kernel, *window[1:3], strict=True):
        assume(side + 2 * padding > dilation * (taps - 1))
    torch.manual_seed(sum(counts))
    examples, inputs, outputs = counts
    x = laid_out(torch.randn(examples, inputs, *size), layouts[0])
    weight = laid_out(torch.randn(outputs, inputs, *kernel), layouts[1])
    check_backward(x, weight, window, scope, keep, layouts[2], needs)


@settings(max_examples=100)
@given(
    st.tuples(st.integers(1, 20), st.integers(1, 3), st.integers(1, 3)),
    pairs(7, 14),
    st.one_of(pairs(3, 3), pairs(1, 4)),
    st.builds(cpu.ConvSettings, pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(2, 20)),
    SCOPES,
    st.floats(0.01, 1),
    st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
    NEEDS,
)
def test_grouped_convolution(counts, size, kernel, window, scope, keep, layouts, needs):
    torch.manual_seed(sum(counts))
    examples, inputs, outputs = counts  # of one group
    x = laid_out(torch.randn(examples, inputs * window.groups, *size), layouts[0])
    weight = laid_out(torch.randn(outputs * window.groups, inputs, *kernel), layouts[1])
    check_backward(x, weight, window, scope, keep, layouts[2], needs)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("scope", ["element", "position"])
def test_sampled_entries_come_in_an_order_that_backward_reads(scope, layout):
    x, weight = torch.randn(3, 70, 7, 9), torch.randn(200, 70, 3, 3)
    grad = laid_out(torch.randn(3, 200, 7, 9), layout)
    draw = Sample(0.5, scope=scope).draw(grad)
    entries = cpu.sample(grad, *draw, 0.5, positions=scope == "position")
    window = cpu.ConvSettings((1, 1), (1, 1), (1, 1))
    dx, _, _ = cpu.sparse_backward(entries, x, weight, window, (True, False, False))
    wanted = F.conv_transpose2d(entries.to_dense().double(), weight.double(), padding=1)
    oracle.assert_gradients({0: dx}, {0: wanted})


@given(st.integers(1, 400), pairs(1, 300), SCOPES, st.floats(0.01, 1), LAYOUTS, NEEDS)
def test_linear(rows, features, scope, keep, layout, needs):
    torch.manual_seed(rows)
    x, weight = torch.randn(rows, features[1]), torch.randn(features)
    check_backward(laid_out(x, layout), weight, None, scope, keep, layout, needs)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("x", "weight", "window"),
    [
        ((2, 3, 150, 150), (8, 3, 7, 7), ((2, 2), (3, 3), (1, 1))),
        ((1, 5, 9, 2000), (4, 5, 2, 3), ((3, 1), (9, 1), (1, 1))),  # bands wholly in the padding
        ((3, 150, 30, 30), (9, 150, 1, 1), ((2, 2), (0, 0), (1, 1))),
        ((40, 50, 4, 4), (400, 50, 3, 3), ((1, 1), (1, 1), (1, 1))),
    ],
)
def test_shapes_that_span_many_tiles(x, weight, window, layout):
    x, weight = laid_out(torch.randn(x), layout), laid_out(torch.randn(weight), layout)
    check_backward(x, weight, cpu.ConvSettings(*window), "example", 0.5, layout, (True, True, True))


@pytest.mark.parametrize("scope", ["example", "map", "channel", "element", "position"])
@pytest.mark.parametrize("groups", [1, 8])
def test_any_number_of_threads_gives_the_same_bits(scope, groups):
    x, weight = torch.randn(9, 16, 24, 24), torch.randn(48, 16 // groups, 3, 3)
    grad, window = torch.randn(9, 48, 24, 24), cpu.ConvSettings((1, 1), (1, 1), (1, 1), groups)
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        if scope in ("element", "position"):
            torch.manual_seed(1)
            draw = Sample(0.3, scope=scope).draw(grad)
            entries = cpu.sample(grad, *draw, 0.3, positions=scope == "position")
        else:
            entries = cpu.top_k(grad, count(grad.shape, scope, 0.3), scope)
        results.append(cpu.sparse_backward(entries, x, weight, window, (True, True, True)))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 6, 5)}, "do not fit"),
        ({"x": torch.zeros(3, 3, 5, 5)}, "do not fit"),
        ({"weight": torch.zeros(4, 2, 3, 3)}, "do not fit"),
        ({"window": cpu.ConvSettings((1, 1), (0, 0), (1, 1), 3)}, "do not fit"),
        ({"window": None}, "do not fit"),
        ({"window": cpu.ConvSettings((0, 1), (0, 0), (1, 1))}, "do not fit"),
        ({"x": torch.zeros(2, 3, 5, 5).double()}, "float32"),
        ({"x": torch.zeros(2, 3, 5, 5, device="meta")}, "on the CPU"),
        ({"x": torch.zeros(2, 3, 5, 5).to_sparse()}, "strided"),
        ({"x": torch.zeros(()).expand(2, 3, 2**15, 2**15)}, "entries"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    window = cpu.ConvSettings((1, 1), (0, 0), (1, 1))
    good = {"x": torch.zeros(2, 3, 5, 5), "weight": torch.zeros(4, 3, 3, 3), "window": window}
    entries = cpu.top_k(torch.ones(2, 4, 3, 3), 5, "example")
    with pytest.raises(ValueError, match=message):
        cpu.sparse_backward(entries, **good | change, needs=(True, True, True))


@pytest.mark.parametrize("k", [0, 7])
def test_a_count_out_of_range_is_refused(k):
    with pytest.raises(ValueError, match="between 1 and 6"):
        cpu.top_k(torch.ones(2, 6), k, "example")


def test_a_failed_allocation_is_raised(monkeypatch):
    entries = cpu.top_k(torch.ones(2, 6), 2, "example")

    def no_memory(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr(torch, "empty", no_memory)
    with pytest.raises(MemoryError):
        cpu.sparse_backward(entries, torch.ones(2, 3), torch.ones(6, 3), None, (True, True, True))
