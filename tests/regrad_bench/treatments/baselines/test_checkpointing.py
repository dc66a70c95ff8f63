import copy

import pytest
import torch
from torch import nn

import regrad
from regrad_bench.measure.memory import footprint
from regrad_bench.models import build_model
from regrad_bench.tasks.classification import ImageBatch
from regrad_bench.treatments.dense import Dense
from saving import Code, assert_same, step


def listed_blocks():
    blocks = [nn.Sequential(nn.Conv2d(3, 32, 1), nn.GELU(), nn.Conv2d(32, 3, 1)) for _ in range(2)]
    return Code(lambda x, a, b: b(a(x)).mean((2, 3)), *blocks)


@pytest.mark.parametrize("name", ["small_cnn", "resnet18", "a ModuleList"])
def test_checkpointing_saves_less_and_changes_no_gradient(name):
    sizes = {"num_classes": 3, "channels": 3, "size": 16}
    dense = listed_blocks() if name == "a ModuleList" else build_model(name, **sizes)
    model, batch = copy.deepcopy(dense), ImageBatch(torch.randn(2, 3, 16, 16), torch.arange(2))
    Dense(checkpoint=True).attach(model)
    assert_same(step(model, batch.images), step(dense, batch.images))
    assert footprint(model, batch).saved_bytes < 0.6 * footprint(dense, batch).saved_bytes


def test_a_model_without_blocks_is_unsupported():
    with pytest.raises(regrad.Unsupported, match="Sequential or a ModuleList"):
        Dense(checkpoint=True).attach(nn.Linear(2, 2))
