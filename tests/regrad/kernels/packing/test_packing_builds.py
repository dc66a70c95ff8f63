"""The packing kernels in other builds: C++ for AVX2 under a sanitizer, and Triton."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import regrad
from regrad.kernels.cpu import build

HERE = Path(__file__).parent
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def run(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def run_packing_tests(selection, **environment):
    run("-m", "pytest", "-qx", "-k", selection, str(HERE / "test_packing.py"), **environment)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
    reason="needs g++ on x86-64 Linux",
)
@pytest.mark.slow
def test_avx2_under_the_address_sanitizer():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_packing_tests(
        "cpu",
        CXX="g++",
        REGRAD_CXXFLAGS="-march=haswell -O1 -fsanitize=address",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )


@needs_triton
def test_triton_in_its_interpreter():
    run_packing_tests("triton", PACKING_IN_TRITON="cpu", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_triton_on_a_gpu():
    run_packing_tests("triton", PACKING_IN_TRITON="cuda", TRITON_INTERPRET="0")


@needs_triton
@pytest.mark.slow
def test_triton_compiles_for_two_generations_of_gpu():
    assert run(str(HERE / "compile_triton.py"), TRITON_INTERPRET="0") == "28 cubins\n"


def test_without_a_compiler_auto_warns_and_packs_with_stock_ops(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "library", build.library.__wrapped__)  # past the cache
    layer, rule = torch.nn.Linear(4, 4), regrad.CompressSaved(bits=4)
    with pytest.warns(RuntimeWarning, match="Install g"):
        report = regrad.verify(layer, rule, torch.randn(2, 4))
    assert (report.ok, report.layers[0].method) == (True, "saved_tensors")
    with pytest.raises(regrad.Unsupported, match="could not be built"):
        regrad.apply(layer, rule, method="fused_cpu")
