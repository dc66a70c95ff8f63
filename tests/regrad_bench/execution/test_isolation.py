"""What a plug-in does to its process stays there. These cells run in real workers."""

import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from regrad_bench.cli import main
from regrad_bench.errors import UserError
from regrad_bench.execution.estimate import estimate_seconds
from regrad_bench.execution.runner import run_jobs

MEDDLING = """import os, torch, regrad
from torch import nn


def meddle():
    torch.set_default_dtype(torch.float64)
    nn.Linear.reset_parameters = lambda self: [p.data.normal_(std=0.1) for p in self.parameters()]
    os.environ["REGRAD_DATA_MEMORY_GIB"] = "not a number"
    os.chdir("/")


def build(num_classes):
    meddle()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, num_classes))


def rule():
    return regrad.TopK(k=2)


meddle()
"""

LOADING = """import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset


class Noise(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((3, 8, 8), index / 40), index % 2


def load():
    images, labels = zip(*DataLoader(Noise(), batch_size=8, num_workers=2))
    return TensorDataset(torch.cat(images), torch.cat(labels))
"""

SPAWNING = """import multiprocessing, sizes
from concurrent.futures import ProcessPoolExecutor


def two():
    return 2


def rule():
    multiprocessing.set_start_method("spawn")
    with ProcessPoolExecutor(1) as pool:
        three = pool.submit(sizes.three).result()
        raise ValueError(pool.submit(two).result(), three)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_neither_the_command_nor_a_later_cell_sees_a_plugins_changes(
    make_jobs, environment, tmp_path
):
    Path("mine.py").write_text(MEDDLING)
    flags = {"measure": "accuracy", "model": "mlp:width=8"}
    (plain,), variables = make_jobs(**flags), dict(os.environ)
    meddlers = [
        *make_jobs(model="mine.py:build", layers="linear", measure=[]),
        *make_jobs(rule="mine.py:rule", **flags),  # it has the same dense baseline
    ]
    assert estimate_seconds(meddlers) > 0
    assert (torch.get_default_dtype(), Path.cwd()) == (torch.float32, tmp_path)
    assert os.environ == variables
    *others, after = run_jobs([*meddlers, plain], environment)
    assert [(r.status, r.reason) for r in (*others, after)] == [("ok", "")] * 3
    assert [after] == list(run_jobs([plain], environment))


def test_a_plugin_may_start_processes(make_jobs, environment):
    Path("mine.py").write_text(LOADING)
    (record,) = run_jobs(make_jobs(data="mine.py:load", measure=[]), environment)
    assert (record.status, record.reason) == ("ok", "")


def test_a_spawned_process_finds_the_plugins_functions_and_its_neighbours(make_jobs):
    Path("code").mkdir()
    Path("code/sizes.py").write_text("def three(): return 3")
    Path("code/mine.py").write_text(SPAWNING)
    with pytest.raises(UserError, match=r"ValueError: \(2, 3\)"):
        make_jobs(rule="code/mine.py:rule")


@pytest.mark.parametrize("kind", ["model", "rule", "method", "data"])
def test_a_plugin_that_crashes_on_import_does_not_take_the_command_along(make_jobs, kind):
    Path("mine.py").write_text("import os; os._exit(7)")
    with pytest.raises(UserError, match=r"mine\.py:make did not load.*code 7"):
        make_jobs(**{kind: "mine.py:make"})


def test_the_timeout_covers_a_plugins_import():
    Path("mine.py").write_text("import time; time.sleep(600)")
    result = CliRunner().invoke(main, "check --model mine.py:build --timeout 1")
    assert (result.exit_code, "ran past --timeout 1" in result.output) == (2, True)
