"""Fixtures that make a whole cell take a fraction of a second."""

import struct

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from made_up_records import *  # noqa: F403 (fixtures)
from regrad_bench.cli import main
from regrad_bench.config.grid import load_blocks
from regrad_bench.data import resolve_data
from regrad_bench.execution import layouts, worker
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.measure import speed
from regrad_bench.papers.attack.settings import AttackBlock
from regrad_bench.records import Environment
from regrad_bench.tasks.classification import ImageWorkload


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
        return plan_jobs(load_blocks(None, {**tiny, "method": "hooks", **flags}, AttackBlock))

    return make


@pytest.fixture
def make_workload(make_jobs):
    def make(**flags):
        (job,) = make_jobs(**flags)
        return ImageWorkload(job.cell, resolve_data(job.task.source).load(job.cell.size))

    return make


@pytest.fixture
def environment():
    return Environment("", "regrad bench", None, None, {}, "Linux", "a CPU", None, threads=1)


@pytest.fixture
def few_pairs(monkeypatch):
    monkeypatch.setattr(speed, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(speed, "MOST_SECONDS", 0)
    monkeypatch.setattr(layouts, "MOST_SECONDS", 0)


@pytest.fixture
def in_process(monkeypatch, few_pairs):
    """Cells run in the test's own process, where its patches reach them."""
    monkeypatch.setattr(worker.Worker, "call", lambda _, function, *args: function(*args))
    monkeypatch.setattr(worker.Worker, "start", lambda *_: None)


@pytest.fixture
def regrad_command(in_process):
    return lambda line, *more: CliRunner().invoke(
        main, [*line.split(), *map(str, more)], catch_exceptions=False
    )


@pytest.fixture(scope="session")
def targeted(tmp_path_factory):
    """Four noisy images, laid out as the NIPS 2017 set is."""
    folder = tmp_path_factory.mktemp("attack") / "targeted"
    (folder / "images").mkdir(parents=True)
    random = np.random.default_rng(0)
    lines = ["ImageId,URL,TrueLabel,TargetClass,Author"]
    for number, name in enumerate(("0012", "1e10", "ab", "cd")):
        pixels = random.integers(256, size=(40, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{name}.png")
        lines.append(f'{name},,{number + 1},{number + 2},"Café, Inc."')
    (folder / "images.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Folders of tiny classifiers with five classes, by their role in `dwp`."""
    import transformers as hf

    torch.manual_seed(0)
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    vit = hf.ViTConfig(num_attention_heads=2, num_labels=5, **sizes)
    folders = {}
    for role, config in {"resnet18": resnet, "resnet50": resnet, "vit": vit}.items():
        folders[role] = folder = tmp_path_factory.mktemp("weights") / f"tiny-{role}"
        hf.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
        hf.ViTImageProcessor(image_mean=[0.1, 0.2, 0.3], image_std=[0.5] * 3).save_pretrained(
            folder
        )
    return folders
