"""A batch of a user's task."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad_bench.plugins.seeding import seeded
from regrad_bench.tasks.opaque_batch import OpaqueBatch
from regrad_bench.tasks.user.datasets import TaskSplit
from regrad_bench.tasks.workload import ScoredBatch


class TaskBatch(OpaqueBatch, ScoredBatch):
    def __init__(self, split: TaskSplit, numbers: list[int], placement: Mapping[str, Any]) -> None:
        """`numbers` are indices modulo the split's length, and seed its random transforms."""
        self._split, self._count = split, len(numbers)
        self._seed = zlib.crc32(repr((split.name, numbers)).encode())
        self._device = torch.device(placement["device"])
        collated = split.collated((number % len(split) for number in numbers), self._seed)
        super().__init__(collated, split.task.loss, partial(_placed, **placement))

    @property
    def device(self) -> torch.device:
        return self._device

    def forward(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        """The check repeats a step, and puts back only torch's generator."""
        self._split.reseed(self._seed)
        return self.loss_of(model)

    def metric_of(self, model: nn.Module) -> Tensor:
        with self.lent() as batch, seeded(self._seed):
            return self._split.task.metric(model, batch, self._count)


def _placed(
    tensor: Tensor, device: str, dtype: torch.dtype, memory_format: torch.memory_format
) -> Tensor:
    """Always a copy, since the tensor may be a view of the Dataset's own."""
    if not tensor.is_floating_point():
        return tensor.detach().to(device, copy=True)
    is_images = tensor.ndim == 4 and tensor.layout == torch.strided
    layout = memory_format if is_images else torch.preserve_format
    return tensor.detach().to(device, dtype, copy=True, memory_format=layout)
