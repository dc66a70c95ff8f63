"""A record's thread count is the one that its cell was measured with."""

import pytest
import torch

from regrad_bench.execution.runner import run_jobs
from regrad_bench.measure import stages

GREEDY = """
import regrad, torch
from torch import nn

def model(num_classes):
    torch.set_num_threads(2)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, num_classes))

def rule():
    torch.set_num_threads(2)
    return regrad.TopK(k=1)

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        torch.set_num_threads(2)
        return torch.full((1, 8, 8), index, dtype=torch.uint8), index % 2

def data():
    torch.set_num_threads(2)
    return Items()

def in_each_step():
    return regrad.Transform(lambda grad, _: torch.set_num_threads(2) or grad)
"""


@pytest.fixture
def run(make_jobs, environment, in_process, tmp_path, monkeypatch):
    """Gives the record, and the threads that memory was measured with."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "greedy.py").write_text(GREEDY)
    measure_memory, used = stages.measure_memory, []

    def watched(workload, attach):
        memory = measure_memory(workload, attach)
        used.append(torch.get_num_threads())
        return memory

    def run(kind, name):
        (record,) = run_jobs(make_jobs(measure="memory", **{kind: f"{path}:{name}"}), environment)
        return record, used

    monkeypatch.setattr(stages, "measure_memory", watched)
    return run


@pytest.mark.parametrize("kind", ["model", "rule", "data"])
def test_threads_that_a_plugins_function_sets_are_undone(run, kind):
    record, used = run(kind, kind)
    assert (record.status, record.environment.threads, used) == ("ok", 1, [1])


def test_threads_that_are_set_in_a_step_end_the_cell(run):
    record, _ = run("rule", "in_each_step")
    assert (record.status, record.memory) == ("error", None)
    assert "threads to 2" in record.reason
