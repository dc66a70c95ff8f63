"""Other builds of the kernel, and the cache that holds them."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import regrad
from regrad.kernels.cpu import build
from regrad.methods import auto

HERE = Path(__file__).parent
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
PRINT_ISA = [sys.executable, "-c", "import regrad; print(regrad.cpu_kernel_isa())"]


def run_kernel_tests(**environment):
    command = [sys.executable, "-m", "pytest", "-qxs", str(HERE / "test_cpu_kernel.py")]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@on_x86
@pytest.mark.slow
def test_avx2_only():
    run_kernel_tests(REGRAD_CXXFLAGS="-march=haswell", EXPECTED_ISA="AVX2")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
@pytest.mark.slow
def test_address_sanitizer_is_clean():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_kernel_tests(
        CXX="g++",
        REGRAD_CXXFLAGS="-march=native -O1 -g -fsanitize=address",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python does not free everything at exit
    )


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(tmp_path):
    flags = ["-std=c++17", "-O2", "-static", "-pthread", f"-I{build.SOURCES}"]
    program = tmp_path / "standalone"
    subprocess.check_call(["aarch64-linux-gnu-g++", *flags, HERE / "standalone.cpp", "-o", program])
    assert subprocess.check_output(["qemu-aarch64", program], text=True) == "NEON: 60 of 60 right\n"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAD_CACHE", str(tmp_path))
    monkeypatch.setenv("REGRAD_CXXFLAGS", "-O0")  # quick to compile
    build.library.cache_clear()
    auto._warn_once.cache_clear()
    yield tmp_path
    build.library.cache_clear()


def test_killed_rival_and_cut_off_builds_do_no_harm(empty_cache):
    killed = subprocess.Popen(PRINT_ISA, start_new_session=True)
    while killed.poll() is None and not any(empty_cache.iterdir()):
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    assert not list(empty_cache.glob("*.so"))

    rivals = [subprocess.Popen(PRINT_ISA, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert all(rival.communicate()[0].strip() in ("generic", "NEON") for rival in rivals)
    (built,) = empty_cache.glob("*.so")

    built.write_bytes(built.read_bytes()[:5000])
    assert regrad.verify(
        nn.Linear(4, 4), regrad.TopK(k=1), torch.randn(2, 4), method="fused_cpu"
    ).ok


def test_the_cache_is_reused_until_the_source_or_torch_changes(empty_cache, monkeypatch):
    sources = empty_cache / "src"
    sources.mkdir()
    monkeypatch.setattr(build, "SOURCES", sources)

    def builds(source):
        (sources / "kernel.cpp").write_text(source)
        build.library.cache_clear()
        build.library()
        return {path.stat().st_ino for path in empty_cache.glob("*.so")}

    assert builds("int a;") == builds("int a;")
    assert len(builds("int b;")) == 2
    monkeypatch.setattr(torch, "__version__", "0.1")
    assert len(builds("int b;")) == 3


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler(empty_cache, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    model, rule = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 1)), regrad.TopK(keep=0.1)
    with pytest.warns(RuntimeWarning, match="Install g") as warned:
        report = regrad.verify(model, rule, torch.randn(2, 2, 4, 4))
    assert len(warned) == 1
    assert report.ok
    assert {layer.method for layer in report.layers} == {"function"}
    assert regrad.cpu_kernel_isa() is None
    with pytest.raises(regrad.Unsupported, match=r"apt install g\+\+"):
        regrad.apply(model, rule, method="fused_cpu")
