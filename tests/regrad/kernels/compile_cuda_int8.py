"""As `compile_cuda.py`, for the kernels of `Int8`: `python compile_cuda_int8.py CAPABILITY`."""

import sys

import torch
from compile_cuda import compile_launches, describe

from regrad.core.ops import ConvOp, LinearOp, Needs
from regrad.kernels.cuda import tensors
from regrad.kernels.int8 import BackwardSeeds, cuda


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def wide_linear():
    x, op = empty(8192, 8192), LinearOp()
    saved = cuda.round_input(x, x.shape, op, 1)
    cuda.backward(x, saved, x.shape, x, op, BackwardSeeds(2, 3), Needs(True, True, True))


def ragged_strided_forward():
    x, weight, bias = (empty(*s, dtype=torch.float32) for s in [(3, 9, 70), (5, 9, 1), (5,)])
    cuda.forward(x, weight, bias, ConvOp((2,), (0,), (1,), False, (0,), 1), 1)


if __name__ == "__main__":
    tensors.refusal = lambda *_: None
    compile_launches(int(sys.argv[1]), lambda *launch: describe(case.__name__, *launch))
    for case in wide_linear, ragged_strided_forward:
        case()
