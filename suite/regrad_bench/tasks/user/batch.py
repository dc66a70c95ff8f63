"""A batch of a user's task, which stays as it is whatever the loss does to it."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from regrad_bench.plugins.seeding import seeded
from regrad_bench.tasks.user.datasets import TaskSplit
from regrad_bench.tasks.user.structures import copy_with, distinct_tensors
from regrad_bench.tasks.workload import ScoredBatch


class TaskBatch(ScoredBatch):
    """The task's loss runs the model, so it is the `forward`, and there are no `inputs`."""

    def __init__(self, split: TaskSplit, numbers: list[int], placement: Mapping[str, Any]) -> None:
        """`numbers` are indices modulo the split's length, and seed its random transforms."""
        self._split, self._count = split, len(numbers)
        self._seed = zlib.crc32(repr((split.name, numbers)).encode())
        self._collated = split.collated((number % len(split) for number in numbers), self._seed)
        self._placement = placement
        self._originals = distinct_tensors(self._collated)
        # Made here, since a copy in each step would count towards its time and its memory.
        self._placed = {id(tensor): _placed(tensor, **placement) for tensor in self._originals}

    @property
    def inputs(self) -> tuple[()]:
        return ()

    @property
    def device(self) -> torch.device:
        return torch.device(self._placement["device"])

    def forward(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        """The check repeats a step, and puts back only torch's generator."""
        self._split.reseed(self._seed)
        return self.loss_of(model)

    def loss_of(self, model: nn.Module) -> Tensor:
        with self._lent() as batch:
            return self._split.task.loss(model, batch)

    def loss(self, output: Tensor) -> Tensor:
        return output

    def metric_of(self, model: nn.Module) -> Tensor:
        with self._lent() as batch, seeded(self._seed):
            return self._split.task.metric(model, batch, self._count)

    @contextmanager
    def _lent(self) -> Iterator[Any]:
        """New containers around the same data. A tensor once written to is copied from then on."""

        def lend(original: Tensor) -> Tensor:
            placed = self._placed.get(id(original))
            lent = _placed(original, **self._placement) if placed is None else placed.detach()
            return lent.requires_grad_(original.requires_grad)

        versions = {key: tensor._version for key, tensor in self._placed.items()}
        try:
            yield copy_with(self._collated, self._originals, lend)
        finally:
            for key, version in versions.items():
                if self._placed[key]._version != version:
                    del self._placed[key]


def _placed(
    tensor: Tensor, device: str, dtype: torch.dtype, memory_format: torch.memory_format
) -> Tensor:
    """Always a copy, since the tensor may be a view of the Dataset's own."""
    if not tensor.is_floating_point():
        return tensor.detach().to(device, copy=True)
    is_images = tensor.ndim == 4 and tensor.layout == torch.strided
    layout = memory_format if is_images else torch.preserve_format
    return tensor.detach().to(device, dtype, copy=True, memory_format=layout)
