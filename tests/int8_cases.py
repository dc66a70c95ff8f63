"""Layers and operands that reach every path of an 8-bit kernel, and the comparison with float64."""

from random import Random

import torch

from regrad.core.ops import ConvOp, LinearOp, Needs
from regrad.kernels.int8 import BackwardSeeds, stock

ALL = Needs(True, True, True)
FORWARD_SEED, SEEDS = 7, BackwardSeeds(2**31 - 1, 5)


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


def in_bfloat16(x, weight, bias, grad):
    return x.bfloat16(), weight.bfloat16(), bias, grad.bfloat16()


def results(kernels, op, x, weight, bias, grad, needs=ALL):
    output, saved = kernels.forward(x, weight, bias, op, FORWARD_SEED)
    return [output, *kernels.backward(grad, saved, x.shape, weight, op, SEEDS, needs)]


def largest_codes(sign):
    """Operands of a Linear layer whose every pair of products is as large as it can be."""
    x, weight = torch.full((128, 128), sign * 3.0), torch.full((128, 128), sign * 0.7)
    return x, weight, torch.zeros(128), torch.ones(128, 128)


def in_float64(op, *tensors):
    return results(stock, op, *(tensor.double() for tensor in tensors))


def assert_near(found, wanted):
    """As near as float32 sums get. A single wrong code is further off."""
    for ours, true in zip(found, wanted, strict=True):
        rounding = 2**-8 if ours.dtype == torch.bfloat16 else 0
        summing = 2e-6 * float(true.abs().max())
        torch.testing.assert_close(ours.double(), true, rtol=rounding, atol=summing)


def gradients(layer, x, grad):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
