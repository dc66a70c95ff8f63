"""The Triton kernels of `Int8` compile ahead of time, to 8-bit tensor-core instructions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SMALLEST_SHARED_MEMORY = 99 * 1024  # for one program, among the GPUs from sm_80 on


@pytest.mark.parametrize(
    ("capability", "instruction"),
    [pytest.param(80, "mma.", marks=pytest.mark.slow), (90, "wgmma.")],
)
def test_the_products_are_on_8_bit_tensor_cores(capability, instruction):
    command = [sys.executable, Path(__file__).with_name("compile_cuda_int8.py"), str(capability)]
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=compiling, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launches = [json.loads(line) for line in result.stdout.splitlines()]
    kernels = {"rounding._block_peaks", "rounding._quantize", "product._multiply"}
    assert {launch["kernel"] for launch in launches} == kernels

    for launch in launches:
        assert launch["binary_bytes"] > 0 and launch["target"].startswith(f"sm_{capability}")
        assert launch["shared_bytes"] <= SMALLEST_SHARED_MEMORY, launch
        assert not launch["scalar_loads"], launch
        if launch["kernel"] == "product._multiply":
            assert launch["products"] and launch["vector_copies"], launch
            for product in launch["products"]:
                assert product.startswith(instruction) and ".s32.s8.s8" in product
