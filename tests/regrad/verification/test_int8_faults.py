"""`verify` finds faults that are planted in Int8's products and rounding."""

import pytest
import torch
from torch import nn

import regrad
from regrad import Int8
from regrad.kernels.int8 import cpu, stock


def _wrong_products(monkeypatch):
    right = stock.backward
    monkeypatch.setattr(stock, "backward", lambda grad, *rest: right(grad * 1.001, *rest))


def _noise(fn):
    right = stock._noise
    return lambda patch: patch.setattr(stock, "_noise", lambda *given: fn(right(*given)))


@pytest.mark.parametrize(
    ("plant", "problem"),
    [
        (_wrong_products, "is off by"),
        (_noise(lambda noise: noise * 0 + 2**15), "is biased"),
        (_noise(lambda noise: noise * 15 // 16), "is biased"),
        (_noise(lambda noise: 2 * noise - 2**15), "more than a step"),
    ],
)
def test_verify_finds_a_planted_fault(monkeypatch, plant, problem):
    plant(monkeypatch)
    report = regrad.verify(nn.Linear(32, 32), Int8(), torch.randn(64, 32), method="function")
    assert problem in report.reason


@pytest.mark.parametrize("fault", [None, "rounds to nearest", "scales by 1.01"])
@pytest.mark.parametrize("autocast", [False, True])
def test_verify_finds_a_faulty_kernel_in_bfloat16(monkeypatch, fault, autocast):
    right = cpu.backward

    def backward(grad, saved, shape, weight, op, seeds, needs):
        if fault == "rounds to nearest":
            seeds = seeds._replace(grad=-1)
        dx, dw, db = right(grad, saved, shape, weight, op, seeds, needs)
        return dx, dw * 1.01 if fault == "scales by 1.01" else dw, db

    monkeypatch.setattr(cpu, "backward", backward)
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = nn.Conv1d(32, 32, 3, dtype=dtype), torch.randn(16, 32, 6, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        report = regrad.verify(layer, Int8(), x, method="fused_cpu")
    assert "bfloat16's rounding" in report.reason if fault else report.ok, report
