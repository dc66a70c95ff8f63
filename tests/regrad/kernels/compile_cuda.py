"""Compile the Triton kernels for a GPU that is not here, and print what came out as JSON lines.

    python compile_cuda.py CAPABILITY

The real launchers run, on tensors without memory, so each kernel is specialised and tiled just as
it would be for that layer. It needs a process of its own, since the interpreter patches Triton.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from regrad import Sample
from regrad.kernels.cuda import backward, sample, tiles, top_k
from regrad.kernels.cuda.geometry import Window


def layer(dtype, examples, inputs, outputs, side=None, stride=1):
    """dL/dy, x, the weight and the window of a 3×3 convolution or, with no side, of a Linear."""
    empty = partial(torch.empty, dtype=dtype, device="meta")
    if side is None:
        return empty(examples, outputs), empty(examples, inputs), empty(outputs, inputs), Window()
    empty = partial(empty, memory_format=torch.channels_last)
    return (
        empty(examples, outputs, side // stride, side // stride),
        empty(examples, inputs, side, side),
        empty(outputs, inputs, 3, 3),
        Window((stride, stride), (1, 1), (1, 1)),
    )


def channels(grad, *rest, share=8):
    k = grad.shape[1] // share
    backward.from_channels(grad, top_k.top_channels(grad, k), k, *rest, (True, True, False))


def positions(grad, *rest):
    found = sample.sample_positions(grad, *Sample(0.1, scope="position").draw(grad), 0.125, None)
    backward.from_positions(grad, *found, *rest, (True, True))


def entries(grad, *_):
    top_k.top_entries(grad, 9, grad.shape[1:].numel())
    sample.sample_entries(grad, *Sample(0.1).draw(grad), None, 0.5)


def products(grad, *rest, tf32):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    backward.from_channels(grad, None, grad.shape[1], *rest, (True, True, False))


CASES = {
    "bfloat16 conv channels": lambda: channels(*layer(torch.bfloat16, 256, 128, 128, 56, 2)),
    "bfloat16 conv positions": lambda: positions(*layer(torch.bfloat16, 256, 256, 256, 14)),
    "bfloat16 conv entries": lambda: entries(*layer(torch.bfloat16, 2, 8, 8, 4)),
    "float16 linear channels": lambda: channels(*layer(torch.float16, 1024, 8192, 8192), share=16),
    "tf32 linear": lambda: products(*layer(torch.float32, 128, 128, 128), tf32=True),
    "float32 linear": lambda: products(*layer(torch.float32, 16, 16, 16), tf32=False),
}


def compile_launches(capability, report):
    """From now on, a launch only compiles, and calls `report(kernel, programs, compiled)`."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        report(kernel, grid, run(kernel, *args, grid=grid, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    tiles.resident_programs = lambda _: 2 * 132  # an H100's


def describe(case, kernel, grid, compiled):
    ptx = compiled.asm["ptx"]
    facts = {
        "case": case,
        "kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
        "binary_bytes": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "target": re.search(r"^\.target (\w+)", ptx, re.M)[1],
        "products": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", ptx))),
        "vector_copies": len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", ptx)),
        "scalar_loads": len(re.findall(r"ld\.global\.b16", ptx)),
    }
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    compile_launches(int(sys.argv[1]), lambda *launch: describe(name, *launch))
    for name in CASES:
        CASES[name]()
