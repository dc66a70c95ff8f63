"""The Triton kernels of `Int8` against stock ops: the same codes, and the same products."""

from importlib import import_module

import pytest
import torch

from regrad.core.ops import ConvOp, LinearOp, Needs
from regrad.kernels.int8 import GROUP, BackwardSeeds, Rounded, stock

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on inf and NaN

ALL = Needs(True, True, True)
SEEDS = BackwardSeeds(2**31 - 1, 1)


@pytest.fixture
def cuda(triton_device):
    """Imported only now, since a kernel is made for the interpreter or not as it is defined."""
    with triton_device:
        yield import_module("regrad.kernels.int8.cuda")


def conv(stride, padding):
    return ConvOp(stride, padding, (1,) * len(stride), False, (0,) * len(stride), 1)


# The shape of x, the outputs, and the op.
CASES = {
    "one value": ((1, 1), 1, LinearOp()),
    "whole tiles": ((128, 128), 128, LinearOp()),
    "ragged": ((133, 130), 141, LinearOp()),
    "pointwise": ((3, 33, 7, 8), 17, conv((1, 1), (0, 0))),
    "strided": ((5, 9, 7, 6), 11, conv((2, 2), (0, 0))),
    "padded, in two blocks": ((67, 3, 3, 6), 5, conv((1, 3), (0, 2))),
    "one strided pixel": ((3, 4, 1, 1), 5, conv((2, 2), (0, 0))),
    "only padding is read": ((1, 4, 1), 5, conv((2,), (1,))),
    "3-D": ((2, 3, 3, 2, 4), 2, conv((2, 1, 3), (1, 0, 0))),
}


def uneven(shape):
    """Rows and channels of very different sizes, so that a wrong scale shows."""
    sizes = torch.rand(shape[0], 1, *shape[2:]) * torch.rand(shape[1], *[1] * (len(shape) - 2))
    return torch.randn(shape) * sizes


def operands(shape, outputs, op):
    x, weight = uneven(shape), uneven((outputs, shape[1], *[1] * (len(shape) - 2)))
    return [x, weight, torch.randn(outputs), uneven(op.forward(x, weight, None).shape)]


def results(kernels, op, x, weight, bias, grad, needs=ALL):
    output, saved = kernels.forward(x, weight, bias, op, 7)
    return [output, *kernels.backward(grad, saved, x.shape, weight, op, SEEDS, needs)]


def check(cuda, op, tensors, needs=ALL, tolerance=2e-6):
    """One wrong code moves a result by about 1e-4 of the largest."""
    found = results(cuda, op, *tensors, needs)
    wanted = results(stock, op, *(tensor.double() for tensor in tensors), needs)
    for ours, true in zip(found, wanted, strict=True):
        if true is None:
            assert ours is None
            continue
        limit = tolerance * float(true.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours.double(), true, rtol=0, atol=limit, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_the_products_are_those_of_stock_ops(cuda, case):
    check(cuda, CASES[case][2], operands(*CASES[case]))


def as_stock(cuda, rounded, scaling, shape):
    """The kernels' codes and scales in the reference's layout. The filling must be zeros."""
    examples, pixels, block = steps = cuda.rounding.SumSteps.of(shape, scaling)
    if scaling.along == 2:
        codes = rounded.codes.transpose(0, 1).reshape(examples, pixels, -1)
        scales = rounded.scales.T.reshape(examples, pixels, -1)
    else:
        codes = rounded.codes.view(steps.blocks, steps.per_block, shape[1], -1, block)
        codes = codes.permute(0, 4, 1, 3, 2).reshape(steps.blocks * block, -1, shape[1])
        scales = rounded.scales[:: steps.per_block, None]
    inside = codes[:examples, :pixels, : shape[1]]
    assert inside.count_nonzero() == codes.count_nonzero()
    return Rounded(inside, scales)


@pytest.mark.parametrize("case", ["ragged", "strided"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e-33), (torch.float32, 1e37), (torch.float16, 1), (torch.bfloat16, 1)],
    ids=str,
)
def test_one_seed_gives_the_codes_and_scales_of_stock_ops(cuda, case, dtype, size):
    x, weight, _, grad = operands(*CASES[case])
    table = stock.Scalings(x.shape, weight.shape, CASES[case][2])
    for tensor, *pair in [
        (x, (table.input_for_output, None), (table.input_for_weight, 7)),
        (weight, (table.weight_for_output, None), (table.weight_for_input, 1)),
        (grad, (table.grad_for_input, 2**31 - 1), (table.grad_for_weight, 2**31 - 1)),
    ]:
        tensor = (tensor * size).to(dtype)
        tensor[1] = 0
        found = cuda.rounding.quantize(tensor, *(cuda.rounding.Rounding(*each) for each in pair))
        for ours, (scaling, seed) in zip(found[:2], pair, strict=True):
            ours, true = as_stock(cuda, ours, scaling, tensor.shape), scaling.quantize(tensor, seed)
            torch.testing.assert_close(ours, true, rtol=0, atol=0)


@pytest.mark.parametrize(
    "needs", [Needs(input=True), Needs(weight=True), Needs(bias=True)], ids=str
)
def test_only_what_is_needed_is_computed(cuda, needs):
    check(cuda, CASES["strided"][2], operands(*CASES["strided"]), needs)


def test_half_precision_is_rounded_once_at_the_end(cuda):
    tensors = [tensor.half() for tensor in operands(*CASES["pointwise"])]
    check(cuda, CASES["pointwise"][2], tensors, tolerance=2**-11)


@pytest.mark.parametrize(
    "relaid",
    [
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1) if t.dim() > 1 else t,
        lambda t: torch.stack([t, t + torch.nan], -1)[..., 0],
        lambda t: t[:1].expand_as(t),
    ],
    ids=["channels-last", "with gaps", "expanded"],
)
def test_any_strides(cuda, relaid):
    case = (3, 5, 3, 2), 4, conv((1, 1), (0, 0))
    check(cuda, case[2], [*map(relaid, operands(*case))])


def test_a_split_sum_takes_each_step_and_the_bias_once(cuda, monkeypatch):
    monkeypatch.setattr("regrad.kernels.cuda.tiles.splits", lambda *_: 2)
    check(cuda, LinearOp(), operands((2 * GROUP + 3, 5), 4, LinearOp()))


def test_every_tile_of_a_ragged_band_is_written(cuda):
    rows, columns = (
        (cuda.product.BAND.value + 1) * cuda.product.TILE.rows - 5,
        cuda.product.TILE.columns + 1,
    )
    left, right = (
        Rounded(torch.randint(-127, 128, (1, n, 32), dtype=torch.int8), torch.ones(1, n))
        for n in (rows, columns)
    )
    wanted = left.codes[0].double() @ right.codes[0].double().T
    assert torch.equal(cuda.product.multiply(left, right, torch.float32).double(), wanted)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("which", [0, 1, 3], ids=["x", "weight", "grad"])
@pytest.mark.parametrize("case", [((6, 5), 4, LinearOp()), ((3, 4, 36), 3, conv((2,), (0,)))])
def test_what_is_not_finite_stays_visible(cuda, case, which, bad):
    op, tensors = case[2], operands(*case)
    tensors[which][1, 2, ...].view(-1)[0] = bad
    x, weight, bias, grad = tensors
    dense = op.forward(x, weight, bias), *op.backward(grad, x, weight, ALL)
    pairs = zip(results(cuda, op, *tensors), dense, results(stock, op, *tensors), strict=True)
    for ours, exact, true in pairs:
        assert not ours[~exact.isfinite()].isfinite().any()
        assert torch.equal(ours.isfinite(), true.isfinite())


def reserved(*shape, dtype):
    try:
        return torch.empty(shape, dtype=dtype)
    except RuntimeError:
        pytest.skip("cannot reserve the memory")


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_reading_past_32_bits(cuda, dim):
    """Each stride fits 32 bits, and twice it does not. The memory between is never touched."""
    strides, op = [9, 3, 1], conv((1,), (0,))
    strides[dim] = far = 2**30 + 64
    memory = reserved(2 * far + 128, dtype=torch.float16)
    near = x, weight, bias, grad = [t.half() for t in operands((3, 3, 3), 3, op)]
    x, weight, grad = (
        memory.as_strided(t.shape, strides, 32 * i).copy_(t)
        for i, t in enumerate((x, weight, grad))
    )
    found = results(cuda, op, x, weight, bias, grad)
    torch.testing.assert_close(found, results(cuda, op, *near), rtol=0, atol=0)


@pytest.fixture
def only_the_last_tile(cuda, triton_device, monkeypatch):
    """The interpreter runs the last program alone, and leaves the rest of the memory untouched."""
    if triton_device.type == "cuda":
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    def launch(kernel, programs, splits=1):
        def set_grid_idx(*_):
            builder.grid_idx = programs - 1, 0, 0

        monkeypatch.setattr(builder, "set_grid_idx", set_grid_idx)
        return kernel[1, 1, 1]

    for module in cuda.rounding, cuda.product:
        monkeypatch.setattr(module, "launch", launch)


def test_codes_past_32_bits(cuda, only_the_last_tile):
    row = torch.randn(1, 2**14)
    x = row.expand(2**17 + GROUP, -1)
    reserved(2, *x.shape, dtype=torch.int8)
    table = stock.Scalings(x.shape, x.shape, LinearOp())
    wanted = [
        cuda.rounding.Rounding(s, None) for s in (table.grad_for_input, table.grad_for_weight)
    ]
    far, near = (cuda.rounding.quantize(t, *wanted)[:2] for t in (x, x[:GROUP, -GROUP:]))
    for ours, true in zip(far, near, strict=True):
        assert all(torch.equal(a[-1:, -GROUP:], b) for a, b in zip(ours, true, strict=True))


def test_a_product_past_32_bits(cuda, only_the_last_tile):
    rows, tile = 2**24 + cuda.product.TILE.rows, cuda.product.TILE.rows
    reserved(4, rows, GROUP, dtype=torch.int8)
    left = Rounded(torch.empty(2, rows, GROUP, dtype=torch.int8), torch.empty(2, rows))
    left.codes[:, -tile:].random_(-2, 3)
    left.scales[:, -tile:] = 1
    right = Rounded(left.codes[:, -tile:].flip(1), torch.ones(2, tile))
    wanted = (left.codes[:, -tile:].float() @ right.codes.float().mT).sum(0)
    assert torch.equal(cuda.product.multiply(left, right, torch.float16)[-tile:], wanted.half())


def test_shapes_that_do_not_belong_together_are_refused(cuda):
    op, (x, weight, bias, grad) = LinearOp(), operands((6, 5), 4, LinearOp())
    saved = cuda.round_input(x, weight.shape, op, 1)
    with pytest.raises(RuntimeError, match="does not fit the channels"):
        cuda.forward(x[:, 1:], weight, bias, op, None)
    with pytest.raises(RuntimeError, match="padding cannot be negative"):
        cuda.forward(x[..., None], weight[..., None], bias, conv((1,), (-1,)), None)
    with pytest.raises(ValueError, match="grad has shape"):
        cuda.backward(grad[1:], saved, x.shape, weight, op, SEEDS, ALL)
    for wrong in None, stock.round_input(x, weight.shape, op, 1):
        with pytest.raises(ValueError, match="saved codes"):
            cuda.backward(grad, wrong, x.shape, weight, op, SEEDS, ALL)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "case",
    [
        ((2048, 1024), 1536, LinearOp()),
        ((2181, 1030), 645, LinearOp()),
        ((64, 64, 28, 28), 256, conv((1, 1), (0, 0))),
        ((64, 256, 28, 28), 512, conv((2, 2), (0, 0))),
    ],
)
def test_a_layer_that_fills_the_gpu(cuda, case):
    tensors = operands(*case)
    check(cuda, case[2], tensors, tolerance=1e-5)
    check(cuda, case[2], [tensor.bfloat16() for tensor in tensors], tolerance=2**-8)
