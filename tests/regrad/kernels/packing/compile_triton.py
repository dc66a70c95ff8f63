"""Compile every packing kernel for sm_80 and sm_90, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from regrad.kernels.packing import cuda

TYPES = {
    **dict.fromkeys(("values", "out", "kept", "cut"), "*fp32"),
    **dict.fromkeys(("codes", "ranges", "bitmap", "marked"), "*i32"),
    "ends": "*i64",
    "count": "i32",
    "seed": "i32",
    "low": "fp32",
    "high": "fp32",
    "BITS": "constexpr",
}

cubins = [
    triton.compile(
        ASTSource(kernel, {name: TYPES[name] for name in kernel.arg_names}, constants),
        target=GPUTarget("cuda", generation, 32),
    ).asm["cubin"]
    for name, kernel in vars(cuda).items()
    if name.endswith("_kernel")
    for constants in ([{"BITS": b} for b in (2, 4, 8)] if "BITS" in kernel.arg_names else [{}])
    for generation in (80, 90)
]
print(sum(map(bool, cubins)), "cubins")
