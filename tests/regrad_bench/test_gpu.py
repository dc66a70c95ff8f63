"""`make bench-gpu`, on tiny layers."""

import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import regrad
from regrad_bench.gpu import cases, run
from regrad_bench.gpu.steps import Step

CHANNELS = regrad.TopK(k=2, scope="channel")
LINEAR = cases.Case("tiny", partial(nn.Linear, 4, 8), [(3, 4)], [CHANNELS])


@pytest.fixture
def bench(triton_device, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SECONDS", 0)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def bench(case, seconds=1000):
        report = tmp_path / "gpu" / "report.md"
        passed = run.run([[case]], triton_device, torch.float16, report, "the command", seconds)
        text = report.read_text()
        assert "`the command`" in text and torch.__version__ in text
        header, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines() if "|" in line)
        return passed, [dict(zip(header, row, strict=True)) for row in rows]

    return bench


def test_the_convolutions_are_resnet_50s():
    case, seen = cases.targets()[2], Counter()
    with torch.device("meta"):
        model = case.build()
        chosen = regrad.select_layers(model, case.layers).values()
        assert [*chosen] == [m for m in model.modules() if getattr(m, "kernel_size", 0) == (3, 3)]
        for layer in chosen:
            layer.register_forward_pre_hook(
                lambda conv, x: seen.update([(conv.out_channels, x[0].shape[2], conv.stride[0])])
            )
        model(torch.empty(case.input_shapes[0]))
    assert seen == cases.RESNET_50_CONVOLUTIONS


def test_each_method_is_checked_and_timed(bench):
    passed, rows = bench(LINEAR)
    assert passed and torch.backends.cudnn.benchmark
    assert [row["method"] for row in rows if row["launch"] == "eager"] == ["fused_cuda", "function"]
    for row in rows:
        assert row["status"].startswith("ok") and float(row["backward, ms"]) > 0


def test_figures_come_from_the_faster_layout(bench, monkeypatch):
    def eager(step):
        if "forward" in vars(step.model[0]):  # the rule is attached
            return lambda: [0.001, 0.001, 0.002]
        return lambda: [0.001, 0.009 if step.inputs[0].is_contiguous() else 0.003, 0.002]

    monkeypatch.setattr(Step, "eager", eager)
    monkeypatch.setattr(run, "METHODS", ["function"])
    _, rows = bench(cases.convolutions("two", [(8, 4, 1), (8, 4, 2)], batch=2))
    figures = ["channels_last", "eager", "3.000", "1.000", "3.00× (3.00–3.00)", "1.50× (1.50–1.50)"]
    assert [list(row.values())[3:-1] for row in rows] == [figures] * 3


def test_what_is_wrong_fails_or_comes_too_late_is_not_timed(bench, monkeypatch, tmp_path):
    outcomes = [Mock(ok=False, reason="off by 1"), MemoryError("out of\nmemory")]
    monkeypatch.setattr(Step, "verify", Mock(side_effect=outcomes))
    passed, rows = bench(LINEAR)
    assert not passed and not any(row["backward, ms"] for row in rows)
    assert [row["status"] for row in rows] == [
        "wrong: off by 1",
        "error: MemoryError: out of memory",
    ]
    (tmp_path / "gpu" / "report.md").unlink()
    assert {row["status"] for row in bench(LINEAR, seconds=-1)[1]} == {"skipped: out of time"}


def test_each_part_is_captured_once_and_then_only_replayed(monkeypatch):
    log = []

    @contextmanager
    def capture(graph, pool, stream):
        log.append("capture")
        yield
        graph.replay.side_effect = partial(log.append, "replay")

    for name in ("Stream", "current_stream", "graph_pool_handle", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    step = Step(LINEAR, torch.device("cpu"), torch.float32, torch.contiguous_format)
    step.model.register_forward_hook(lambda *_: log.append("forward"))
    step.inputs[0].register_hook(lambda _: log.append("backward"))
    assert len(step.graphed()()) == 3
    captured = ["capture", "forward", "capture", "backward", "capture"]
    assert log == ["forward", "backward"] * 2 + captured + ["replay"] * 3


def test_it_starts_without_the_suites_other_packages_and_asks_for_a_gpu():
    code = """
import runpy, sys, torch
sys.modules.update(dict.fromkeys(["msgspec", "click", "matplotlib", "pandas", "tabulate"]))
torch.cuda.is_available = lambda: False
runpy.run_module("regrad_bench.gpu", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 2 and "torch sees no CUDA GPU" in result.stderr
