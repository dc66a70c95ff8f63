"""A cell made concrete: its models, batches, loss and optimizer, the same for every measure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from regrad_bench.data import Data, Split
from regrad_bench.data.augment import shift_and_flip
from regrad_bench.errors import UserError
from regrad_bench.models import build_model, input_channels
from regrad_bench.records import Cell, Layout
from regrad_bench.tasks.optimizers import OPTIMIZERS

MEMORY_FORMATS: dict[Layout, torch.memory_format] = {
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
}

Attach = Callable[[nn.Module], object]
"""Puts a cell's rule on a model."""


def set_up_torch(threads: int) -> None:
    """For one piece of work in a worker, before its first step."""
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True  # cuDNN keeps its first choice
    # After eight versions of a function torch runs it eagerly, and each model can need its own.
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


@dataclass(frozen=True)
class Batch:
    images: Tensor
    labels: Tensor

    def loss(self, logits: Tensor) -> Tensor:
        return cross_entropy(logits, self.labels)


@dataclass(frozen=True)
class Workload:
    cell: Cell
    data: Data
    layout: Layout = "contiguous"
    model_source: str | None = None  # `Job.model`: a plug-in's path, which the cell does not hold

    def __post_init__(self) -> None:
        if self.cell.batch > len(self.data.train):
            raise UserError(
                f"A batch of {self.cell.batch} is more than the {len(self.data.train)} training "
                f"images of {self.cell.data}. Choose a smaller batch."
            )

    @cached_property
    def channels(self) -> int:
        """Of the images that the model gets."""
        return input_channels(
            self.model_source or self.cell.model,
            num_classes=self.data.num_classes,
            channels=self.data.channels,
            size=self.cell.size,
        )

    def model(self, attach: Attach | None = None, seed: int | None = None) -> nn.Module:
        """A fresh model in training mode; dense without `attach`. Seeds the global generator."""
        torch.manual_seed(self.cell.recipe.seeds[0] if seed is None else seed)
        model = build_model(
            self.model_source or self.cell.model,
            num_classes=self.data.num_classes,
            channels=self.channels,
            size=self.cell.size,
        )
        model.to(**self._placement()).train()
        if attach:
            attach(model)
        return model

    def optimizer(self, model: nn.Module, lr: float | None = None) -> torch.optim.Optimizer:
        recipe = self.cell.recipe
        return OPTIMIZERS[recipe.optimizer](model, recipe.lr if lr is None else lr)

    def batch(self, split: Split, indices: Tensor, augment: torch.Generator | None = None) -> Batch:
        images, labels = split.batch(indices, self.cell.recipe.normalise)
        if augment:
            images = shift_and_flip(images, augment)
        if self.channels != self.data.channels:
            images = images.repeat(1, self.channels, 1, 1)
        return Batch(images.to(**self._placement()), labels.to(self.cell.device))

    def epoch(self, order: torch.Generator) -> Tensor:
        """Shuffled training indices, one row a step. The few that fill no batch are left out."""
        shuffled = torch.randperm(len(self.data.train), generator=order)
        return shuffled.unfold(0, self.cell.batch, self.cell.batch)

    def first_batch(self) -> Batch:
        """The batch that training starts with; the check, speed and memory all use it."""
        order = torch.Generator().manual_seed(self.cell.recipe.seeds[0])
        return self.batch(self.data.train, self.epoch(order)[0])

    def _placement(self) -> dict[str, Any]:
        return {
            "device": self.cell.device,
            "dtype": getattr(torch, self.cell.dtype),
            "memory_format": MEMORY_FORMATS[self.layout],
        }
