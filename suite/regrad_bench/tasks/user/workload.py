"""A user's task, once it is loaded."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from regrad_bench.errors import UserError
from regrad_bench.plugins.seeding import random_state_kept
from regrad_bench.records import Layout
from regrad_bench.tasks.modes import is_compiled
from regrad_bench.tasks.user.batch import TaskBatch
from regrad_bench.tasks.user.datasets import TaskSplit, TaskSplits
from regrad_bench.tasks.user.methods import CheckedTask
from regrad_bench.tasks.workload import Attach, Metric, TrainingWorkload

_EPOCH_MARKS = 2**20


@dataclass(frozen=True)
class TaskWorkload(TrainingWorkload):
    kind = "A task of your own"
    data: TaskSplits
    task: CheckedTask

    def __post_init__(self) -> None:
        if self.cell.batch > len(self.data.train):
            raise self.task.mistake(
                "data",
                f"gives {len(self.data.train)} training examples, which is less than a batch of "
                f"{self.cell.batch}. Choose a smaller batch.",
            )

    @property
    def metric(self) -> Metric:
        return Metric(self.task.task.metric_name, self.task.task.higher_is_better)

    def new_model(self) -> nn.Module:
        self.data.train.reseed(torch.initial_seed())
        placement = self.placement
        model = self.task.model().to(placement["device"], placement["dtype"])
        if any(map(nn.parameter.is_lazy, model.parameters())):
            self.first_batch().loss_of(model.eval())
        # Channels-last has no meaning for other weights, and `to` would refuse those of a Conv3d.
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=placement["memory_format"])
        return model.train()

    def model(
        self, attach: Attach | None = None, seed: int | None = None, *, modes: bool = True
    ) -> nn.Module:
        model = super().model(attach, seed, modes=modes)
        if is_compiled(model) and not self._calls_model:
            raise self.task.mistake("loss", "never calls model(...), which is what gets compiled.")
        return model

    @cached_property
    def _calls_model(self) -> bool:
        calls = []
        with random_state_kept(self.cell.device):
            model = self.new_model()
            model.register_forward_pre_hook(lambda *_: calls.append(True))
            self.first_batch().loss_of(model)
        return bool(calls)

    def epoch(self, order: torch.Generator) -> Tensor:
        """Offset by a multiple of the split's length, so each epoch's random transforms differ."""
        rows = super().epoch(order)
        return rows + len(self.data.train) * torch.randint(_EPOCH_MARKS, (), generator=order)

    def batch(
        self, split: TaskSplit, indices: Tensor, augment: torch.Generator | None = None
    ) -> TaskBatch:
        return TaskBatch(split, indices.tolist(), self.placement)

    def usual_layout(self) -> Layout:
        """The loss and the metric must run in it too."""
        if any(parameter.ndim == 4 for parameter in self.model().parameters()):
            try:
                replace(self, layout="channels_last").try_out()
            except UserError:  # as x.view(len(x), -1) raises
                return "contiguous"
            return "channels_last"
        return "contiguous"

    def try_out(self) -> None:
        """A dense step, so that the task's mistakes show before a training, and as its own."""
        task, model, batch = self.task, self.model(), self.first_batch()
        if not (loss := batch.loss_of(model)).isfinite():
            raise task.mistake("loss", f"gives {loss.item()} for the untrained model.")
        with task.running("loss", " in the backward pass"):
            loss.backward()
        if all(parameter.grad is None for parameter in model.parameters()):
            raise task.mistake("loss", "gives no gradient to the model that it is handed.")
        if task.defines("metric"):
            examples = torch.arange(min(self.cell.batch, len(self.data.validation)))
            with torch.no_grad():
                values = self.batch(self.data.validation, examples).metric_of(model.eval())
            if not values.isfinite().all():
                raise task.mistake("metric", "gives NaN or infinity for the untrained model.")
