"""The named tasks: fixed data and splits, and a dense recipe that was tuned before any rule ran."""

import os
from collections.abc import Mapping
from typing import Any

from regrad_bench.core.paths import typed_path
from regrad_bench.data import Data
from regrad_bench.errors import UserError
from regrad_bench.tasks.spec import SUBSETS

CIFAR_10 = {"classes": 10, "training images": 50_000, "test images": 10_000, "px": 32}
FIXED = ("model", "size", *SUBSETS)

_SHARED = {
    "data": "cifar10",
    "validation_per_class": 100,
    "test_per_class": 200,
    "batch": 64,
    "optimizer": "adamw",
    "budgets": (0.25, 0.5, 1),
    "tune": (0.5, 2),
    "measure": ("accuracy",),
    "rule": "dense",
}
NAMED_TASKS: dict[str, dict[str, Any]] = {
    "cnn-scratch": {
        **_SHARED,
        "model": "vgg11_bn",
        "size": 32,
        "per_class": 1280,
        "epochs": 1,
        "lr": 5e-4,
    },
    "cnn-finetune": {
        **_SHARED,
        "model": "timm/resnet18.a1_in1k",
        "size": 64,
        "per_class": 500,
        "epochs": 2,
        "lr": 3e-3,
        "head_lr": 3e-3,
    },
    "vit-finetune": {
        **_SHARED,
        "model": "facebook/dinov2-small",
        "size": 70,
        "per_class": 320,
        "epochs": 1,
        "lr": 2e-5,
        "head_lr": 1e-2,
    },
}


def check_fixed(choice: Mapping[str, Any]) -> None:
    """A name must stand for one problem. The recipe is free, and so is where the files are."""
    name = choice["task"]
    for key in FIXED:
        # A folder of the pretrained model serves a machine without a network.
        if choice[key] != (fixed := NAMED_TASKS[name][key]) and not (
            key == "model" and _is_copy(choice[key], fixed)
        ):
            raise UserError(f"{name} fixes {key} at {fixed}. To change it, leave out the task.")


def _is_copy(folder: str, name: str) -> bool:
    """Only a folder can be: on the hub, another owner's model of that name is another model."""
    path = typed_path(folder)
    named_alike = "/" in name and path.name == name.rpartition("/")[2]
    return named_alike and os.path.isdir(path)  # noqa: PTH112 (never raises)


def check_is_cifar_10(task: str, label: str, data: Data) -> None:
    counts = len(data.train) + len(data.validation), len(data.test)
    found = data.num_classes, *counts, data.train.images.shape[-1]
    for (what, wanted), number in zip(CIFAR_10.items(), found, strict=True):
        if number != wanted:
            raise UserError(
                f"{task} trains on CIFAR-10, which has {wanted:,} {what}, and {label} has "
                f"{number:,}. For other data, name a --model in place of the task."
            )
