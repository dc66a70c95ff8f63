"""A task once it is loaded: all that the check and the measures know of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from regrad_bench.plugins.seeding import random_state_kept
from regrad_bench.records import Cell, Layout, Record
from regrad_bench.tasks.head import output_parameters
from regrad_bench.tasks.modes import compile_model, run_in_bfloat16
from regrad_bench.tasks.optimizers import build_optimizer

MEMORY_FORMATS: dict[Layout, torch.memory_format] = {
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
}

Attach = Callable[[nn.Module], object]
"""Puts a cell's treatment on a model."""


class Batch(ABC):
    """What one step takes, with the task's loss."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[Tensor, ...]:
        """The model's arguments."""

    @abstractmethod
    def loss(self, output: Any) -> Tensor:
        """A scalar, from what `forward` gives for `inputs`."""

    def forward(self, model: nn.Module, *inputs: Tensor) -> Any:
        return model(*inputs)

    def loss_of(self, model: nn.Module) -> Tensor:
        """The forward pass of a step."""
        return self.loss(self.forward(model, *self.inputs))

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device


class ScoredBatch(Batch):
    @abstractmethod
    def metric_of(self, model: nn.Module) -> Tensor:
        """One value for each example. Their mean over a split is recorded as its accuracy."""


@dataclass(frozen=True)
class Workload(ABC):
    """Enough for the check, speed and memory."""

    kind: ClassVar[str]  # to start a message with
    cell: Cell
    layout: Layout = field(default="contiguous", kw_only=True)

    @abstractmethod
    def new_model(self) -> nn.Module:
        """On the cell's device, in its dtype and in `layout`."""

    @abstractmethod
    def first_batch(self) -> Batch:
        """The same at each call. The check, speed and memory all use it."""

    def model(
        self, attach: Attach | None = None, seed: int | None = None, *, modes: bool = True
    ) -> nn.Module:
        """A fresh model; dense without `attach`. Seeds the global generator.

        With `modes`, it runs under autocast or compiled if the cell says so.
        """
        self.seed_torch(self.cell.recipe.seeds[0] if seed is None else seed)
        model = self.new_model()
        if attach:
            attach(model)
        if modes and self.cell.autocast:
            run_in_bfloat16(model)
        if modes and self.cell.compile:
            compile_model(model)
        return model

    def seed_torch(self, seed: int) -> None:
        torch.manual_seed(seed)

    def optimizer(self, model: nn.Module, rate_factor: float = 1) -> torch.optim.Optimizer:
        recipe = self.cell.recipe
        return build_optimizer(model, recipe, self.head if recipe.head_lr else (), rate_factor)

    @cached_property
    def head(self) -> frozenset[str]:
        """The names of the output layer's parameters."""
        with random_state_kept(self.cell.device):
            model = self.model(modes=False)
            return output_parameters(model, partial(self.first_batch().loss_of, model))

    def own_measures(
        self, record: Record, attach: Attach, measures: Collection[str]
    ) -> Iterator[Record]:
        """The record after each stage of the measures that only this task has."""
        yield from ()

    @property
    def steps_per_epoch(self) -> int:
        return 1

    def dense_step(self) -> Callable[[], object]:
        """One of `steps_per_epoch`, to estimate a run's time from."""
        model, batch = self.model(), self.first_batch()
        optimizer = self.optimizer(model, rate_factor=0)

        def step() -> None:
            batch.loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def usual_layout(self) -> Layout:
        """`channels_last` for a model that has 2D filters and can run in it."""
        workload = replace(self, layout="channels_last")
        model, batch = workload.model(modes=False), workload.first_batch()
        if not any(parameter.ndim == 4 for parameter in model.parameters()):
            return "contiguous"
        try:
            batch.loss_of(model).backward()
        except RuntimeError:  # as x.view(len(x), -1) raises
            return "contiguous"
        return "channels_last"

    @property
    def placement(self) -> dict[str, Any]:
        """The arguments of `to`, for a model or for images."""
        return {
            "device": self.cell.device,
            "dtype": getattr(torch, self.cell.dtype),
            "memory_format": MEMORY_FORMATS[self.layout],
        }


class Metric(NamedTuple):
    name: str = "accuracy"
    higher_is_better: bool = True

    def merit(self, value: float) -> float:
        """Higher for a better value."""
        return value if self.higher_is_better else -value


class Splits(Protocol):
    @property
    def train(self) -> Sized: ...
    @property
    def validation(self) -> Sized: ...
    @property
    def test(self) -> Sized: ...


@dataclass(frozen=True)
class TrainingWorkload(Workload):
    """With data and a metric, so that accuracy can be measured too."""

    data: Splits

    @property
    def metric(self) -> Metric:
        return Metric()

    @abstractmethod
    def batch(
        self, split: Any, indices: Tensor, augment: torch.Generator | None = None
    ) -> ScoredBatch:
        """These examples of one of the `data`'s splits."""

    @property
    def steps_per_epoch(self) -> int:
        return len(self.data.train) // self.cell.batch

    def epoch(self, order: torch.Generator) -> Tensor:
        """Shuffled training indices, one row a step. The few that fill no batch are left out."""
        shuffled = torch.randperm(len(self.data.train), generator=order)
        return shuffled.unfold(0, self.cell.batch, self.cell.batch)

    def first_batch(self) -> ScoredBatch:
        """The batch that training starts with."""
        order = torch.Generator().manual_seed(self.cell.recipe.seeds[0])
        return self.batch(self.data.train, self.epoch(order)[0])
