"""The C++ kernel against stock ops in float64. `test_int8_builds.py` runs it in other builds."""

import os
from random import Random

import pytest
import torch

from regrad.core.ops import ConvOp, LinearOp, Needs
from regrad.kernels.int8 import BackwardSeeds, Rounded, cpu, stock
from regrad.testing.cases import channels_last

ALL = Needs(True, True, True)
SEEDS = BackwardSeeds(2**31 - 1, 5)


def conv(stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
    return ConvOp(stride, padding, dilation, False, (0,) * len(stride), 1)


def at_random(seed):
    draw = Random(seed)
    size, stride, padding, dilation = (
        (draw.randint(least, most), draw.randint(least, most))
        for least, most in ((1, 4), (1, 3), (0, 3), (1, 2))
    )
    sides = [d * (k - 1) + draw.randint(1, 6) for k, d in zip(size, dilation, strict=True)]
    examples, inputs, outputs = draw.randint(1, 19), draw.randint(1, 40), draw.randint(1, 40)
    return (examples, inputs, *sides), (outputs, inputs, *size), conv(stride, padding, dilation)


# The shapes of x and W, and the op.
CASES = {
    "one value": ((1, 1), (1, 1), LinearOp()),
    "groups and strips": ((133, 530), (645, 530), LinearOp()),
    "stretches of blocks": ((2181, 20), (9, 20), LinearOp()),
    "pointwise": ((3, 33, 7, 8), (17, 33, 1, 1), conv()),
    "taps that read only padding": ((5, 8, 1, 1), (8, 8, 3, 3), conv(padding=(1, 1))),
    "small maps": ((70, 140, 2, 2), (130, 140, 3, 3), conv(padding=(1, 1))),
    "pieces of a block": ((13, 16, 23, 24), (8, 16, 3, 3), conv(padding=(1, 1))),
    "1-D": ((2, 5, 700), (7, 5, 5), conv((2,), (2,), (3,))),
    **{f"random {seed}": at_random(seed) for seed in range(12)},
}


def operands(x, weight, op):
    """Rows and channels of very different sizes, so that a wrong scale shows."""

    def uneven(shape):
        sizes = torch.rand(shape[0], 1, *shape[2:]) * torch.rand(shape[1], *[1] * (len(shape) - 2))
        return torch.randn(shape) * sizes

    x, weight = uneven(x), uneven(weight)
    return x, weight, torch.randn(len(weight)), uneven(op.forward(x, weight, None).shape)


def results(kernels, op, x, weight, bias, grad, needs=ALL):
    output, saved = kernels.forward(x, weight, bias, op, 7)
    return [output, *kernels.backward(grad, saved, x.shape, weight, op, SEEDS, needs)]


def assert_as_in_float64(op, *tensors):
    wanted = results(stock, op, *(tensor.double() for tensor in tensors))
    for ours, true in zip(results(cpu, op, *tensors), wanted, strict=True):
        torch.testing.assert_close(ours.double(), true, rtol=0, atol=2e-6 * float(true.abs().max()))


def test_the_build_is_the_one_asked_for():
    assert isinstance(cpu.isa(), str), cpu.isa()
    assert os.environ.get("EXPECTED_ISA") in (None, cpu.isa())


@pytest.mark.parametrize("case", CASES)
def test_products_equal_float64s_on_the_same_codes(case):
    assert_as_in_float64(CASES[case][2], *operands(*CASES[case]))


@pytest.mark.parametrize("case", ["groups and strips", "pieces of a block", "random 1"])
def test_threads_layouts_and_needs_change_no_bit(case):
    op, (x, weight, bias, grad) = CASES[case][2], operands(*CASES[case])
    torch.set_num_threads(1)
    wanted = results(cpu, op, x, weight, bias, grad)
    torch.set_num_threads(3)
    x, weight, grad = map(channels_last, (x, weight, grad))
    torch.testing.assert_close(results(cpu, op, x, weight, bias, grad), wanted, rtol=0, atol=0)
    assert torch.equal(cpu.forward(x, weight, bias, op, None)[0], wanted[0])
    saved = cpu.round_input(x, weight.shape, op, 7)
    for index, name in enumerate(Needs._fields):
        found = cpu.backward(grad, saved, x.shape, weight, op, SEEDS, Needs(**{name: True}))
        assert torch.equal(found[index], wanted[1 + index])
        assert sum(each is not None for each in found) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(sign):
    x, weight = torch.full((128, 128), sign * 3.0), torch.full((128, 128), sign * 0.7)
    assert_as_in_float64(LinearOp(), x, weight, torch.zeros(128), torch.ones(128, 128))
    assert_as_in_float64(LinearOp(), x.abs(), weight, torch.zeros(128), -torch.ones(128, 128))


def test_sums_too_long_for_int32():
    x, weight = torch.ones(8, 1, 40_000), torch.ones(1, 1, 2)  # 320,000 times 127 times 63.5
    op, grad = conv((1,), (0,), (1,)), torch.ones(8, 1, 39_999)
    assert_as_in_float64(op, x, weight, torch.zeros(1), grad)
    x, weight = torch.ones(1, 300_000), torch.ones(1, 300_000)
    found = cpu.forward(x, weight, None, LinearOp(), None)[0]
    torch.testing.assert_close(found, torch.tensor([[300_000 * 128 / 127]]), rtol=1e-4, atol=0)


def test_expanded_tiny_and_huge_operands():
    x, weight, bias, grad = operands((9, 20), (5, 20), LinearOp())
    assert_as_in_float64(LinearOp(), x[:1].expand(9, 20), weight, bias, grad[:, :1].expand(9, 5))
    assert_as_in_float64(LinearOp(), x * 1e30, weight, bias, grad * 1e-32)


def test_tensors_that_do_not_fit_are_refused():
    x, weight, _, grad = operands((9, 20), (5, 20), op := LinearOp())
    saved = cpu.round_input(x, weight.shape, op, 0)
    with pytest.raises(ValueError, match="grad has shape"):
        cpu.backward(grad[:8], saved, x.shape, weight, op, SEEDS, ALL)
    for wrong in None, Rounded(saved.codes[1:], saved.scales), Rounded(*saved[::-1]):
        with pytest.raises(ValueError, match="saved codes"):
            cpu.backward(grad, wrong, x.shape, weight, op, SEEDS, ALL)
