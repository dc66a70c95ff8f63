"""Image classification from a pretrained model."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from regrad_bench.core.paths import typed_path
from regrad_bench.data import Split, resolve_data
from regrad_bench.data.sources import data_plugin
from regrad_bench.errors import UserError
from regrad_bench.models import model_names, model_plugin
from regrad_bench.models.hub import files_digest
from regrad_bench.models.pretrained import Checkpoint, open_checkpoint
from regrad_bench.plugins.loading import split_name
from regrad_bench.records import Cell, Digests
from regrad_bench.tasks.classification import Classification, ImageWorkload, planned_data
from regrad_bench.tasks.spec import Tried

BATCH = 16
FEWEST_STEPS = 120  # in a few dozen, a new head is still far from fitted
# AdamW's. Batch norm makes a network bear rates that would wreck a transformer.
RATE_WITH_BATCH_NORM, RATE_WITHOUT, HEAD_RATE = 5e-4, 1e-5, 5e-3


def is_pretrained(text: str) -> bool:
    """A name on the hub has a slash. A built-in or a plug-in wins over a folder of its name."""
    if split_name(text)[0] in model_names() or model_plugin(text):
        return False
    return "/" in text or bool(text and os.path.isdir(typed_path(text)))  # noqa: PTH112 (never raises)


@dataclass(frozen=True)
class PretrainedWorkload(ImageWorkload):
    checkpoint: Checkpoint = field(kw_only=True)

    def new_model(self) -> nn.Module:
        return self.checkpoint.build(self.data.num_classes, self.cell.size).to(**self.placement)

    def images(self, split: Split, indices: Tensor) -> Tensor:
        return self.checkpoint.preprocess(split.images[indices], self.cell.size)


@dataclass(frozen=True)
class FineTuning(Classification):
    checkpoint: Checkpoint = field(kw_only=True)

    @classmethod
    def defaults(cls, choice: Mapping[str, Any], tried: Tried) -> dict[str, Any]:
        checkpoint, _ = tried(model_plugin, _opened, choice["model"])
        return {"optimizer": "adamw", "batch": BATCH, "size": checkpoint.own_size}

    @classmethod
    def schedule(cls, choice: Mapping[str, Any], tried: Tried) -> dict[str, float]:
        _, has_batch_norm = tried(model_plugin, _opened, choice["model"])
        lr = RATE_WITH_BATCH_NORM if has_batch_norm else RATE_WITHOUT
        scale = 10 if choice["optimizer"] == "sgd" else 1
        source = planned_data(choice, tried)[0]
        if most := choice["per_class"]:
            images = sum(min(size, most) for size in tried(data_plugin, _class_sizes, source))
        else:
            images = tried(data_plugin, _training_images, source)
        epochs = math.ceil(FEWEST_STEPS * choice["batch"] / max(images, choice["batch"]))
        return {"lr": scale * lr, "head_lr": HEAD_RATE, "epochs": max(choice["epochs"], epochs)}

    @classmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        checkpoint, _ = tried(model_plugin, _opened, choice["model"])
        if not choice["normalise"]:
            raise UserError(
                f"{checkpoint.label} normalises as it was trained: leave out normalise."
            )
        source, label, _ = planned_data(choice, tried)
        fresh = replace(checkpoint)  # without the library's objects, which need not pickle
        task = cls(str(checkpoint.folder), source, checkpoint=fresh)
        return task, {"model": checkpoint.label, "data": label}

    def stored_size(self, cell: Cell) -> int:
        return self.checkpoint.stored_size(cell.size)

    def load(self, cell: Cell) -> PretrainedWorkload:
        return PretrainedWorkload(cell, self.data(cell), checkpoint=self.checkpoint)

    def model_digests(self, cell: Cell, channels: int, num_classes: int) -> Digests:
        return {"weights": {cell.model: files_digest(self.checkpoint.files)}}

    def layer_names_model(self, cell: Cell) -> nn.Module:
        return self.checkpoint.build(10, cell.size)

    @property
    def is_built_in(self) -> bool:
        return False


def _training_images(source: str) -> int:
    return resolve_data(source).training_images()


def _class_sizes(source: str) -> list[int]:
    return resolve_data(source).class_sizes()


def _opened(source: str) -> tuple[Checkpoint, bool]:
    """The checkpoint, which is known to load, and whether it has batch norm."""
    checkpoint = open_checkpoint(source)
    with torch.random.fork_rng([]):
        model = checkpoint.build(2, checkpoint.own_size)
    return checkpoint, any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
