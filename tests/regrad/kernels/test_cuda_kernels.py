"""The Triton kernels on drawn shapes: on a GPU, or else in the interpreter with tiny tiles."""

import math

import pytest
import torch
import torch.nn.functional as F

from regrad import Sample
from regrad.testing import oracle

pytest.importorskip("triton")
pytest.importorskip("hypothesis")

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on inf and NaN

VALUES = {
    "normal": torch.randn,
    "heavy tails": lambda shape: torch.randn(shape) * (8 * torch.randn(shape)).exp(),
    "ties": lambda shape: torch.randint(-2, 3, shape).float(),
    "constant": lambda shape: torch.full(shape, 0.1),
    "mostly zero": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.03),
    "denormal": lambda shape: torch.randint(-99, 99, shape) * 1e-44,
    "not finite": lambda shape: torch.tensor([1, 2, -math.inf, math.nan])[torch.randint(4, shape)],
}
LAYOUTS = st.sampled_from(["first", "last", "gaps"])
SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 20), st.integers(1, 12), st.integers(1, 12))
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3}
if torch.cuda.is_available():
    TOLERANCES[torch.bfloat16] = 1.6e-2
DTYPES = st.sampled_from(list(TOLERANCES))
NEEDS = st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any)
EVERYTHING = (True, True, True)


@pytest.fixture(scope="module")
def ops(triton_device):
    from regrad.kernels.cuda import ops, tiles

    with pytest.MonkeyPatch.context() as patches:
        if triton_device.type == "cpu":  # so that small tensors span many tiles and splits
            for name, size in {"SIDE": 32, "STREAMED": 1024, "SHORTEST_SPLIT": 1}.items():
                patches.setattr(tiles, name, size)
        yield ops


@pytest.fixture(scope="module")
def place(triton_device):
    def place(tensor, layout="first"):
        tensor = tensor.to(triton_device)
        if layout == "gaps":
            return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else tensor

    return place


@settings(max_examples=25)
@given(
    SHAPES,
    st.sampled_from(["example", "map", "channel"]),
    st.floats(0.001, 1),
    st.sampled_from(list(VALUES)),
    DTYPES,
    LAYOUTS,
)
@example((2, 9, 16, 16), "example", 0.3, "ties", torch.float32, "last")
@example((2, 9, 16, 16), "example", 0.7, "not finite", torch.bfloat16, "first")
@example((3, 1100, 1, 1), "channel", 0.5, "ties", torch.float16, "first")
@example((5, 19, 12, 12), "channel", 0.5, "constant", torch.float32, "last")
@example((1, 19, 1, 1), "channel", 0.3, "not finite", torch.float32, "last")
def test_selection_equals_a_stable_sort(ops, place, shape, scope, keep, values, dtype, layout):
    torch.manual_seed(sum(shape))
    grad = VALUES[values](shape).to(dtype)
    candidates = {"example": shape[1:], "map": shape[2:], "channel": shape[1:2]}[scope]
    k = max(1, round(keep * math.prod(candidates)))
    mask = oracle.top_k_mask(grad, scope, k=k)
    if scope == "channel":
        kept_first = (~mask[0, :, 0, 0]).byte().argsort(stable=True)
        assert ops.top_channels(place(grad, layout), k).tolist() == kept_first.tolist()
    else:
        # These ops only compare bits, so the interpreter can be trusted with bfloat16.
        found = ops.top_k.top_entries(place(grad, layout), k, math.prod(candidates))
        torch.testing.assert_close(found.cpu(), grad.where(mask, 0), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=20)
@given(
    SHAPES,
    st.sampled_from(["element", "position"]),
    st.sampled_from(["keep", "variance"]),
    st.floats(0.001, 1),
    st.sampled_from([name for name in VALUES if name != "denormal"]),
    DTYPES,
    LAYOUTS,
)
@example((2, 9, 12, 12), "element", "keep", 0.6, "heavy tails", torch.float32, "last")
@example((3, 2, 17, 18), "position", "variance", 0.5, "heavy tails", torch.float32, "first")
@example((300, 3, 1, 1), "position", "keep", 0.2, "not finite", torch.float16, "first")
@example((2, 33, 2, 2), "element", "keep", 1.0, "normal", torch.float16, "gaps")
def test_sampling_equals_the_rule_on_the_same_draw(
    ops, place, shape, scope, knob, amount, values, dtype, layout
):
    torch.manual_seed(sum(shape))
    grad, rule = VALUES[values](shape).to(dtype), Sample(scope=scope, **{knob: amount})
    with torch.random.fork_rng([]):
        wanted = rule.select(grad).input
    starts, examples = rule.draw(grad)
    arguments = (place(grad, layout), place(starts), examples, *rule.budgets[0])
    if scope == "element":
        found = ops.sample_entries(*arguments).cpu()
        rounding = 2 * torch.finfo(dtype).eps
        torch.testing.assert_close(found, wanted.of(grad), rtol=rounding, atol=0, equal_nan=True)
    else:
        positions, count, chances = ops.sample_positions(*arguments)
        kept = wanted.mask.flatten()
        assert positions.tolist() == (~kept).byte().argsort(stable=True).tolist()
        assert count == kept.sum()
        probabilities = wanted.probability.flatten().where(kept, 0)
        torch.testing.assert_close(chances.cpu(), probabilities, rtol=1e-6, atol=0)


def check_backward(ops, place, x, weight, window, scope, keep, dtype, layouts, needs):
    x, weight = x.to(dtype), weight.to(dtype)
    leaves = [t.double().requires_grad_() for t in (x, weight, torch.zeros(len(weight)))]
    output = F.conv2d(*leaves, *window) if window else F.linear(*leaves)
    grad, channels = torch.randn(output.shape).to(dtype), len(weight)
    on_device = list(map(place, (grad, x, weight), layouts))
    layer = (*on_device[1:], *(window or [()] * 3))

    if scope == "position":
        needs = (*needs[:2], False)
        shape = (len(grad), 1, *grad.shape[2:])
        chances = (torch.rand(shape) / 2 + 0.5) * (torch.rand(shape) < keep)
        kept = (grad / chances).where(chances > 0, 0)
        positions = (chances == 0).flatten().byte().argsort(stable=True).int()
        lists = positions, chances.count_nonzero().int().view(1), chances.flatten()
        found = ops.position_backward(on_device[0], *map(place, lists), *layer, needs)
    elif scope == "channel":
        order, k = torch.randperm(channels), max(1, round(keep * channels))
        kept = grad.index_fill(1, order[k:], 0)
        found = ops.channel_backward(on_device[0], place(order.int()), k, *layer, needs)
    else:
        kept, found = grad, ops.channel_backward(on_device[0], None, channels, *layer, needs)

    wanted = torch.autograd.grad(output, leaves, kept.double())
    asked = [i for i in range(3) if needs[i]]
    assert {gradient.dtype for gradient in found} <= {dtype}
    found = {i: gradient.cpu() for i, gradient in zip(asked, found, strict=True)}
    oracle.assert_gradients(found, {i: wanted[i] for i in asked}, TOLERANCES[dtype])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


SCOPES = st.sampled_from(["channel", "position", "all"])
THREE_LAYOUTS = st.tuples(LAYOUTS, LAYOUTS, LAYOUTS)


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 10), st.integers(1, 10)),
    pairs(1, 7),
    pairs(1, 4),
    st.tuples(pairs(1, 3), pairs(0, 3), pairs(1, 3)),
    SCOPES,
    st.floats(0.1, 1),
    DTYPES,
    THREE_LAYOUTS,
    NEEDS,
)
@example(
    (2, 3, 4),
    (9, 9),
    (3, 3),
    ((4, 2), (1, 3), (2, 2)),
    "all",
    1,
    torch.float32,
    ("last",) * 3,
    EVERYTHING,
)
def test_convolution(ops, place, counts, size, kernel, window, scope, keep, dtype, layouts, needs):
    for side, taps, padding, dilation in zip(size, kernel, *window[1:], strict=True):
        assume(side + 2 * padding > dilation * (taps - 1))
    torch.manual_seed(sum(counts))
    examples, inputs, outputs = counts
    x, weight = torch.randn(examples, inputs, *size), torch.randn(outputs, inputs, *kernel)
    check_backward(ops, place, x, weight, window, scope, keep, dtype, layouts, needs)


@settings(max_examples=15)
@given(st.integers(1, 70), pairs(1, 40), SCOPES, st.floats(0, 1), DTYPES, THREE_LAYOUTS, NEEDS)
@example(5, (4, 3), "position", 0, torch.float32, ("first",) * 3, EVERYTHING)
def test_linear(ops, place, rows, features, scope, keep, dtype, layouts, needs):
    torch.manual_seed(rows)
    x, weight = torch.randn(rows, features[1]), torch.randn(features)
    check_backward(ops, place, x, weight, None, scope, keep, dtype, layouts, needs)


@pytest.mark.parametrize("scope", ["channel", "position"])
@pytest.mark.parametrize(
    ("x", "weight", "window"),
    [
        ((2, 40, 4, 4), (40, 40, 2, 1), ((1, 1), (1, 0), (1, 1))),  # tiles in every direction
        ((3, 3, 10, 7), (6, 3, 2, 2), ((2, 1), (1, 1), (1, 1))),  # a split sum
    ],
)
def test_shapes_that_span_many_tiles(ops, place, x, weight, window, scope):
    x, weight, layouts = torch.randn(x), torch.randn(weight), ["last"] * 3
    check_backward(ops, place, x, weight, window, scope, 0.6, torch.float16, layouts, EVERYTHING)


def test_positions_are_added_tap_by_tap_if_torch_asks_for_determinism(ops, place, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    x, weight, window = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 2, 2), [(1, 1)] * 3
    layouts, needs = ["first"] * 3, (True, False, False)
    check_backward(ops, place, x, weight, window, "position", 0.5, torch.float32, layouts, needs)


def test_a_pixel_under_no_window_cannot_spoil_the_weights_gradient(ops, place):
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 2)
    x[:, :, 4] = x[..., 4] = math.nan
    window, layouts = ((2, 2), (0, 0), (1, 1)), ["first"] * 3
    check_backward(ops, place, x, weight, window, "all", 1, torch.float32, layouts, EVERYTHING)
