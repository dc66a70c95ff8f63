"""Every Triton kernel compiles ahead of time, to the instructions that it was designed around."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from regrad.kernels import cuda

pytest.importorskip("triton")

SMALLEST_SHARED_MEMORY = 99 * 1024  # for one program, among the GPUs from sm_80 on


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma."), (90, "wgmma.")])
@pytest.mark.slow
def test_every_kernel_compiles(capability, instruction):
    script = Path(__file__).with_name("compile_cuda.py")
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, script, str(capability)]
    result = subprocess.run(command, env=compiling, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launches = [json.loads(line) for line in result.stdout.splitlines()]

    in_the_source = {
        f"{path.stem}.{name}"
        for path in Path(cuda.__file__).parent.glob("*.py")
        for name in re.findall(r"^ +launch\((_\w+),", path.read_text(), re.M)
    }
    assert {launch["kernel"] for launch in launches} == in_the_source

    for launch in launches:
        assert launch["binary_bytes"] > 0 and launch["target"].startswith(f"sm_{capability}")
        assert launch["shared_bytes"] <= SMALLEST_SHARED_MEMORY, launch
        if not launch["kernel"].endswith("_gradient"):
            continue
        precision = launch["case"].split()[0]
        if precision == "float32":  # tensor cores would round it
            assert not launch["products"], launch
            continue
        operand = {"bfloat16": "bf16", "float16": "f16", "tf32": "tf32"}[precision]
        assert launch["products"], launch
        for product in launch["products"]:
            assert product.startswith(instruction) and f".f32.{operand}.{operand}" in product
        if precision != "tf32":  # operands arrive 16 bytes at a time, ahead of their use
            assert launch["vector_copies"] and not launch["scalar_loads"], launch
