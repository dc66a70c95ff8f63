"""What a rule costs when it changes nothing: `make microbench`."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import regrad
from regrad_bench.models import build_model

IDENTITY = regrad.Transform(lambda grad, ctx: grad)
SETTINGS = {
    "dense": (None, None),
    "paused": (IDENTITY, "auto"),
    "identity Transform, hooks": (IDENTITY, "hooks"),
    "identity Transform, function": (IDENTITY, "function"),
}
# Keeping everything of a tiny layer leaves the time that Python takes.
BY_METHOD = {f"keep all, {m}": (regrad.TopK(keep=1), m) for m in ("function", "fused_cpu")}


def step(model, images, labels):
    model.zero_grad()
    cross_entropy(model(images), labels).backward()
    return next(model.parameters()).grad


def time_step(benchmark, setting, model, images, classes):
    (rule, method), dense = (SETTINGS | BY_METHOD)[setting], copy.deepcopy(model)
    labels = torch.randint(classes, images.shape[:1])
    with regrad.apply(model, rule, method=method) if rule else nullcontext() as handle:
        if setting == "paused":
            handle.pause()
        found = benchmark(step, model, images, labels)
    torch.testing.assert_close(found, step(dense, images, labels))


@pytest.mark.parametrize("setting", SETTINGS)
def test_resnet18(benchmark, setting):
    benchmark.group = f"ResNet-18, batch 64, 32 px, {torch.get_num_threads()} threads"
    model = build_model("resnet18", num_classes=10, channels=3, size=32)
    batch = 2 if benchmark.disabled else 64  # untimed, this is only a check of the gradient
    images = torch.randn(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    time_step(benchmark, setting, model.to(memory_format=torch.channels_last), images, 10)


@pytest.mark.parametrize("setting", SETTINGS | BY_METHOD)
def test_ten_tiny_layers(benchmark, setting):
    benchmark.group = f"ten tiny convolutions, {torch.get_num_threads()} threads"
    model = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(10)), nn.Flatten())
    time_step(benchmark, setting, model, torch.randn(1, 4, 2, 2), 16)
