"""Fixtures that make a whole cell take a fraction of a second."""

import struct

import numpy as np
import pytest

from regrad_bench import runner
from regrad_bench.data import resolve_data
from regrad_bench.grid import load_blocks
from regrad_bench.jobs import plan_jobs
from regrad_bench.measure import speed
from regrad_bench.measure.workload import Workload
from regrad_bench.records import Environment


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """A folder of noisy 8 px images in IDX files. The class is the position of a bright row."""
    folder = tmp_path_factory.mktemp("data") / "stripes"
    folder.mkdir()
    random = np.random.default_rng(0)
    for split, count in {"train": 160, "t10k": 50}.items():
        labels = random.integers(4, size=count, dtype=np.uint8)
        images = random.integers(100, size=(count, 8, 8), dtype=np.uint8)
        images[np.arange(count), 2 * labels] += 150
        for kind, array in {"images": images, "labels": labels}.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.tobytes())
    return folder


@pytest.fixture
def make_jobs(stripes):
    def make(**flags):
        tiny = {"model": "mlp", "data": str(stripes), "batch": 16, "epochs": 1, "seeds": 1}
        return plan_jobs(load_blocks(None, {**tiny, "method": "hooks", **flags}))

    return make


@pytest.fixture
def make_workload(make_jobs):
    def make(**flags):
        (job,) = make_jobs(**flags)
        return Workload(job.cell, resolve_data(job.source).load(job.cell.size))

    return make


@pytest.fixture
def environment():
    return Environment("", "regrad bench", None, None, {}, "Linux", "a CPU", None, threads=2)


@pytest.fixture
def few_pairs(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0)
    monkeypatch.setattr(speed, "LAYOUT_SECONDS", 0)


@pytest.fixture
def in_process(monkeypatch, few_pairs):
    """Cells run in the test's own process, where its patches reach them."""
    monkeypatch.setattr(runner.Worker, "call", lambda _, function, *args: function(*args))
