"""With a stand-in for CUDA."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import torch

from regrad_bench.measure import speed
from regrad_bench.measure.cuda_graphs import as_graphs


def test_each_part_is_captured_once_and_then_only_replayed(make_workload, monkeypatch):
    log = []

    @contextmanager
    def capture(graph, pool, stream):
        log.append("capture")
        yield
        graph.replay.side_effect = partial(log.append, "replay")

    def watch(model):
        model.register_forward_hook(lambda *_: log.append("forward"))
        next(model.parameters()).register_hook(lambda _: log.append("backward"))

    for name in ("Stream", "current_stream", "graph_pool_handle", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, Mock)
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(speed, "as_graphs", lambda parts, _: as_graphs(parts, torch.device("cuda")))
    assert speed.timed_step(make_workload(launch="graph"), watch)().total > 0
    captured = ["capture", "forward", "capture", "backward", "capture"]
    assert log == ["forward", "backward"] * 2 + captured + ["replay"] * 3
