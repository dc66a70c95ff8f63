"""Without the tools that Triton builds its launchers with, `auto` takes another method."""

import sys
import sysconfig

import pytest
import torch

from regrad.kernels import cuda

pytest.importorskip("triton")


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    """On a stand-in for a GPU, with a compiler and with the headers in `tmp_path`."""
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(cuda, "_missing_build_tool", cuda._missing_build_tool.__wrapped__)
    return lambda: cuda.refusal(torch.device("cuda"), torch.bfloat16)


def test_a_missing_compiler_is_named(refusal, monkeypatch, tmp_path):
    assert refusal() is None
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in refusal()


def test_missing_headers_are_named(refusal, tmp_path):
    (tmp_path / "Python.h").unlink()
    assert "needs Python's headers" in refusal()
