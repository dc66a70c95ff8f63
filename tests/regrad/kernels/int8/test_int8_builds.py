"""The 8-bit kernel for other instruction sets, and a build that is wrong or missing."""

import ctypes
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import regrad
from int8_cases import (
    CASES,
    FORWARD_SEED,
    SEEDS,
    assert_near,
    in_bfloat16,
    in_float64,
    largest_codes,
    operands,
)
from regrad.core.ops import LinearOp
from regrad.kernels.cpu import build
from regrad.kernels.int8 import cpu
from regrad.methods import auto
from sweeps import sweep

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-Og",
    "-pthread",
    "-Wno-psabi",
    f"-I{build.SOURCES}",
    f"-I{cpu.MAIN.parent}",
]
ASAN = ["-fsanitize=address"]
EMULATED = ["-mavx2", "-include", HERE / "emulated.h"]
on_avx2 = pytest.mark.skipif(
    platform.machine() != "x86_64"
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")
    or not shutil.which("g++"),
    reason="needs g++ and an x86-64 CPU with AVX2",
)


@pytest.fixture(scope="module")
def problems():
    """What standalone.cpp reads, and the dtype and values of each result that it must write."""
    torch.manual_seed(0)
    cases = [(case[2], operands(*case)) for case in CASES.values()]
    cases += [(op, in_bfloat16(*tensors)) for op, tensors in cases]
    cases += [(LinearOp(), largest_codes(sign)) for sign in (1, -1)]
    given, wanted = b"", []
    for op, tensors in cases:
        x, weight, *_ = tensors
        given += bytes(cpu._layer(x.shape, weight.shape, op, x.dtype)[0])
        given += bytes((ctypes.c_int64 * 3)(FORWARD_SEED, *SEEDS))
        given += b"".join(flat(tensor).view(torch.uint8).numpy().tobytes() for tensor in tensors)
        dtypes = x.dtype, x.dtype, torch.float32, torch.float32
        wanted += zip(dtypes, map(flat, in_float64(op, *tensors)), strict=True)
    return given, wanted


def flat(tensor):
    return (tensor.movedim(1, -1) if tensor.dim() > 1 else tensor).flatten()


def check(isa, compiler, runner, problems, folder):
    given, wanted = problems
    program = folder / "standalone"
    subprocess.check_call([*compiler, *FLAGS, HERE / "standalone.cpp", "-o", program])
    done = subprocess.run([*runner, program], input=given, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, isa)
    written = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    parts = written.split([dtype.itemsize * len(true) for dtype, true in wanted])
    for part, (dtype, true) in zip(parts, wanted, strict=True):
        assert_near([part.clone().view(dtype)], [true])


X86_BUILDS = {
    "AVX2": ["-march=haswell", *ASAN],
    "AVX-VNNI": [*EMULATED, "-DEMULATE_AVX_VNNI"],
    "AVX-512": [*EMULATED, "-DEMULATE_AVX512"],
    "AVX-512 VNNI": [*EMULATED, "-DEMULATE_AVX512_VNNI", *ASAN],
    "generic": [],
}


@on_avx2
@pytest.mark.parametrize("isa", sweep(X86_BUILDS, quick=["AVX2", "generic"]))
def test_each_x86_build_is_right(isa, problems, tmp_path):
    check(isa, ["g++", *X86_BUILDS[isa]], [], problems, tmp_path)


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(problems, tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-static", "-march=armv8.2-a+dotprod"]
    check("NEON dot product", compiler, ["qemu-aarch64", "-cpu", "max"], problems, tmp_path)


@on_avx2
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("icelake-server", "vpdpbusd.*%zmm"),
        pytest.param("alderlake", "{vex} vpdpbusd.*%ymm", marks=pytest.mark.slow),
    ],
)
def test_the_vnni_builds_compile_for_their_cpus(target, instruction):
    command = ["g++", *FLAGS, f"-march={target}", "-S", cpu.MAIN, "-o", "-"]
    assert re.search(instruction, subprocess.check_output(command, text=True))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("REGRAD_CACHE", str(tmp_path))
    build.library.cache_clear()
    auto._warn_once.cache_clear()
    yield tmp_path
    build.library.cache_clear()


def assert_not_used(why):
    layer = nn.Linear(128, 128)
    with pytest.warns(RuntimeWarning, match=why), regrad.apply(layer, regrad.Int8()) as handle:
        assert handle.methods == {"": "exact"}
    with pytest.raises(regrad.Unsupported, match=why):
        regrad.apply(layer, regrad.Int8(), method="fused_cpu")


def test_without_a_compiler_auto_warns_and_runs_the_stock_layer(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_not_used("Install g")


@on_avx2
def test_a_build_with_wrong_sums_is_never_used(empty_cache, monkeypatch):
    header = empty_cache / "wrong.h"
    header.write_text("#include <immintrin.h>\n#define _mm256_madd_epi16(a, b) (a)\n")
    monkeypatch.setenv("REGRAD_CXXFLAGS", f"-O0 -mavx2 -include {header}")
    assert_not_used("gets 8-bit sums wrong")
