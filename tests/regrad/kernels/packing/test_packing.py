"""Every set of packing kernels against the format's promises, and against the stock ops."""

import math
import os
from functools import partial

import pytest
import torch

import regrad
from regrad.compression import rounding_check
from regrad.kernels.packing import Affine, Finish, cpu, stock
from saving import small_cnn

KERNELS = {"stock": stock, "cpu": cpu}
DEVICE = "cpu"
if os.environ.get("PACKING_IN_TRITON"):  # set by test_packing_builds.py
    from regrad.kernels.packing import cuda

    KERNELS, DEVICE = {"triton": cuda}, os.environ["PACKING_IN_TRITON"]

# The longest spans several of the C++ tasks, which the interpreter would take seconds for.
every_size = pytest.mark.parametrize("size", [1, 255, 1300, *[70_001] * ("cpu" in KERNELS)])
every_width = pytest.mark.parametrize("bits", [2, 4, 8])


@pytest.fixture(params=KERNELS)
def kernels(request):
    with torch.device(DEVICE):
        yield KERNELS[request.param]


def rounded(kernels, values, bits, seed=1):
    out = torch.empty_like(values)
    kernels.dequantize(*kernels.quantize(values, bits, seed), bits, out)
    return out


def pruned(kernels, values, k):
    out = torch.full_like(values, 7.0)
    kernels.restore(*kernels.prune(values, k), out)
    return out


@every_size
@every_width
def test_a_value_moves_less_than_a_step_of_its_group(kernels, size, bits):
    values = torch.randn(size) * (torch.arange(size) // 256 % 5 * 3.0).exp()
    found = rounded(kernels, values, bits)
    for group, decoded in zip(values.split(256), found.split(256), strict=True):
        span = group.max() - group.min() + group.min().abs() / 128
        assert (decoded - group).abs().max() <= 1.01 * span / (2**bits - 1)
        assert len(decoded.unique()) <= 2**bits


@every_size
@every_width
def test_the_same_seed_gives_the_codes_of_the_stock_ops(kernels, size, bits):
    values, out = torch.randn(size), torch.empty(size)
    codes, ranges = kernels.quantize(values, bits, 2**31 - 1)
    assert codes.nbytes + ranges.nbytes == math.ceil(size / 256) * (32 * bits + 4)
    stock.dequantize(codes, ranges, bits, out)
    differs = (out - rounded(stock, values, bits, 2**31 - 1)).abs() > 1e-5
    assert differs.sum() <= size // 5000  # a fused multiply-add can tip a value that is on the edge


def rounded_columns(kernels, matrix, bits, seed=1):
    out, width = torch.empty_like(matrix), matrix.shape[1]
    parts = kernels.quantize_columns(matrix.flatten(), width, bits, seed)
    kernels.dequantize_columns(*parts, width, bits, out.view(-1))
    return out


@pytest.mark.parametrize("shape", [(1, 1), (131, 37), *[(250, 1043)] * ("cpu" in KERNELS)], ids=str)
@pytest.mark.parametrize("bits", [2, 4, 5, 6, 8])
def test_by_columns_a_value_moves_less_than_a_step_of_its_own_column(kernels, shape, bits):
    matrix = torch.randn(shape) * (torch.arange(shape[1]) % 5 * 3.0).exp()
    found = rounded_columns(kernels, matrix, bits)
    for group, decoded in zip(matrix.split(120), found.split(120), strict=True):
        span = group.amax(0) - group.amin(0) + group.amin(0).abs() / 128
        assert ((decoded - group).abs() <= 1.01 * span / (2**bits - 1)).all()
        assert len(decoded[:, 0].unique()) <= 2**bits
    differs = ~found.isclose(rounded_columns(stock, matrix, bits), 1e-5, 1e-5 * matrix.abs().max())
    assert differs.sum() <= matrix.numel() // 4000


def test_by_columns_a_scale_and_a_shift_apply_on_the_way_in_and_out(kernels):
    scale, shift = torch.rand(21) + 0.5, 1000 * torch.randn(21)
    z, out = torch.rand(130, 21), torch.empty(130, 21)
    parts = kernels.quantize_columns((z / scale + shift).flatten(), 21, 8, 1, Affine(scale, shift))
    kernels.dequantize_columns(*parts, 21, 8, out.view(-1), Finish(Affine(-scale, scale)))
    torch.testing.assert_close(out, scale - z * scale, rtol=0, atol=2 / 255)


@every_width
@pytest.mark.parametrize(
    "shape", [(1, 1, 16), (3, 5, 17), *[(3, 7, 3001)] * ("cpu" in KERNELS)], ids=str
)
def test_each_run_is_scaled_and_shifted_before_it_is_rounded(kernels, shape, bits):
    scale, shift = 2.0 ** torch.randint(-9, 9, (shape[1], 1)), 100 * torch.randn(shape[1], 1)
    values = torch.randn(shape) / scale + shift
    found = kernels.quantize(values.flatten(), bits, 1, Affine(scale, shift, shape[2]))
    wanted = kernels.quantize(((values - shift) * scale).flatten(), bits, 1)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    "shape", [(3, 5, 17), (130, 21, 1), *[(3, 7, 3001)] * ("cpu" in KERNELS)], ids=str
)
@pytest.mark.parametrize("in_place", [False, True])
def test_decoding_scales_adds_and_masks_in_its_pass(kernels, shape, in_place):
    values, addend, signs, plain = torch.randn(4, *shape)
    scale, shift, gain = torch.randn(3, shape[1], 1)
    if shape[2] == 1:
        parts = kernels.quantize_columns(values.flatten(), shape[1], 5, 1)
        decode = partial(kernels.dequantize_columns, *parts, shape[1], 5)
    else:
        decode = partial(kernels.dequantize, *kernels.quantize(values.flatten(), 4, 1), 4)
    decode(plain.view(-1))
    wanted = (plain * scale + shift + addend * (1 if in_place else gain)) * (signs > 0)
    out, bitmap = addend if in_place else values, kernels.mark(signs.flatten(), 0.0, math.nan)
    affine = Affine(scale, shift, shape[2])
    decode(out.view(-1), Finish(affine, addend.view(-1), None if in_place else gain, bitmap))
    torch.testing.assert_close(out, wanted)


def test_by_columns_there_is_no_bias(kernels):
    column = torch.randn(120, 1)
    errors = rounded_columns(kernels, column.repeat(1, 100), 2) - column
    half_step = (column.max() - column.min()) / 6
    assert errors.mean(1).abs().max() < 5 * half_step / math.sqrt(100)
    assert errors.mean().abs() < 5 * half_step / math.sqrt(100 * 120)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_by_columns_nan_and_inf_spoil_their_group_and_a_constant_stays(kernels, bad):
    matrix = torch.randn(130, 3)
    matrix[125, 1], matrix[:, 2] = bad, 0
    found = rounded_columns(kernels, matrix, 4)
    assert found.isnan().nonzero().tolist() == [[row, 1] for row in range(120, 130)]
    assert not found[:, 2].any()


def test_rounding_has_no_bias(kernels):
    group = torch.randn(256)
    found = rounded(kernels, group.repeat(100), 2).view(100, 256)
    step = (group.max() - group.min()) / 3
    assert (found.mean(0) - group).abs().max() < 5 * (step / 2) / math.sqrt(100)
    assert (found - group).mean().abs() < 5 * (step / 2) / math.sqrt(100 * 256)


def test_another_seed_rounds_independently(kernels):
    values = torch.randn(4096)
    errors = torch.stack([rounded(kernels, values, 4, seed) - values for seed in (1, 2)])
    assert errors.corrcoef()[0, 1].abs() < 0.08


@pytest.mark.parametrize("scale", [0, 1e-42, 1, 1e37])
def test_zeros_stay_zero_beside_positive_values_of_any_size(kernels, scale):
    values = torch.randn(300).relu() * scale
    found = rounded(kernels, values, 4)
    assert found.isfinite().all()
    assert not found[values == 0].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_spoil_their_group_and_no_other(kernels, bad):
    values = torch.randn(800)
    values[300] = bad
    assert rounded(kernels, values, 4).isnan().tolist() == [256 <= i < 512 for i in range(800)]
    torch.testing.assert_close(pruned(kernels, values, 1)[300], values[300], equal_nan=True)


@every_size
@pytest.mark.parametrize("high", [math.nan, 1.0])
def test_a_bitmap_selects_what_lies_between_the_bounds(kernels, size, high):
    values, grad, out = torch.randn(size), torch.randn(size), torch.empty(size)
    values[::7], values[1::11], values[2::13], values[3::17] = 0, math.nan, math.inf, 1
    grad[::7] = math.inf  # unmarked, so it must become 0 and not NaN
    kernels.select(kernels.mark(values, 0.0, high), grad, out)
    wanted = torch.ops.aten.threshold_backward(grad, values, 0).masked_fill(values >= high, 0)
    assert torch.equal(out, wanted)


@every_size
@pytest.mark.parametrize("share", [0.001, 0.3, 1])
def test_pruning_keeps_the_largest_magnitudes(kernels, size, share):
    values = (torch.randperm(size) + 1.0) * torch.randn(size).sign()
    k = max(1, round(share * size))
    assert torch.equal(pruned(kernels, values, k), values * (values.abs() > size - k))


def test_pruning_keeps_ties_and_stores_no_zero(kernels):
    values = torch.tensor([0.0, 2, -1, 1, 0.5, 0])
    assert pruned(kernels, values, 2).tolist() == [0, 2, -1, 1, 0, 0]
    assert kernels.prune(values, 6)[1].tolist() == [2, -1, 1, 0.5]
    assert not pruned(kernels, torch.zeros(40), 3).any()


@pytest.mark.skipif("cpu" not in KERNELS, reason="about the C++")
class TestCpu:
    def test_the_number_of_threads_changes_nothing(self):
        values, found = torch.randn(200_000), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append([*cpu.quantize(values, 4, 5), *cpu.prune(values, 999)])
        assert all(map(torch.equal, *found))

    @pytest.mark.parametrize("sizes", [(1, 1, 1), (37, 23, 289), (261, 70, 131), (5, 129, 700)])
    def test_a_pointwise_convolutions_gradients_are_products_on_any_threads(self, sizes):
        outputs, inputs, pixels = sizes
        grad, weight = torch.randn(3, outputs, pixels), torch.randn(inputs, outputs)
        x, found = torch.randn(3, inputs, pixels), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out, sums = torch.full_like(x, math.nan), torch.ones(4, outputs, inputs)
            for adds in (False, True):
                cpu.pointwise_input_grad(grad, weight, out, adds)
            cpu.pointwise_weight_grad(grad, x, sums)
            found.append([out, sums.sum(0)])
        assert all(map(torch.equal, *found))
        wanted = [2 * weight.double() @ grad.double(), 4 + (grad.double() @ x.double().mT).sum(0)]
        torch.testing.assert_close(found[0], wanted, rtol=0, atol=2e-4, check_dtype=False)

    def test_a_run_that_is_shorter_than_a_vector_is_refused(self):
        with pytest.raises(ValueError, match="runs of 4 values"):
            cpu.quantize(torch.ones(8), 4, 0, Affine(torch.ones(2), torch.ones(2), 4))

    @pytest.mark.parametrize("values", [torch.ones(8).double(), torch.ones(16)[::2]])
    def test_a_tensor_that_it_would_misread_is_refused(self, values):
        with pytest.raises(ValueError, match=r"contiguous values of torch\.float32"):
            cpu.quantize(values, 4, 0)


@pytest.mark.skipif("triton" not in KERNELS, reason="test_packing_builds.py runs it")
@pytest.mark.parametrize("settings", [{"bits": 4}, {"keep": 0.3}])
def test_the_triton_method_passes_the_check(settings, monkeypatch):
    monkeypatch.setattr(rounding_check, "_SAMPLE", 16)  # the interpreter takes long for each group
    model, x = small_cnn().to(DEVICE), torch.randn(2, 3, 12, 12, device=DEVICE)
    report = regrad.verify(model, regrad.CompressSaved(**settings), x, method="fused_cuda")
    assert report.ok, report
    assert report.layers[0].method == "fused_cuda"
