"""A tiny task in a file, for tests to subclass."""

import textwrap

import pytest

from regrad_bench.config.grid import load_blocks
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.tasks.user import spec

BASE = """\
import os, random, sys, numpy, torch, regrad_bench
from torch import nn

class Base(regrad_bench.Task):
    metric_name, higher_is_better = "error", False
    defaults = {"batch": 8, "epochs": 2, "seeds": 1}
    def model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    def data(self):
        examples = [{"x": x, "y": x.sum()} for x in torch.randn(49, 4)]
        return examples[:32], examples[32:40], examples[40:]
    def loss(self, model, batch):
        return Base.metric(self, model, batch).square().mean()
    def metric(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).abs()

class Mine(Base):
"""


@pytest.fixture
def write_task(tmp_path):
    """Writes the body of a subclass, and gives what `--task` takes."""

    def write(body="pass", file="mine.py"):
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        (tmp_path / file).write_text(f"{BASE}{body}\n")
        return f"{tmp_path / file}:Mine"

    return write


@pytest.fixture
def in_process(in_process, monkeypatch):
    """Each call opens the task anew, as it would in a process of its own."""

    def call(_, function, *args):
        spec._opened.cache_clear()
        return function(*args)

    monkeypatch.setattr("regrad_bench.execution.worker.Worker.call", call)


@pytest.fixture
def task_job(in_process, write_task):
    def make(body="pass", settings="", **flags):
        flags = {"task": write_task(body) + settings, "method": "hooks", **flags}
        (job,) = plan_jobs(load_blocks(None, flags))
        return job

    return make
