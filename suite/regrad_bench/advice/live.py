"""A model that a user holds, as a workload. Cells run on copies, in the user's own process."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import regrad
from regrad_bench.advice.arguments import check_arguments, needs_training_mode, warn_of_eval_mode
from regrad_bench.advice.caller_state import left_alone
from regrad_bench.advice.candidates import TakenLayers, taken_layers
from regrad_bench.advice.result import Advice
from regrad_bench.advice.search import Screening, search
from regrad_bench.errors import UserError
from regrad_bench.execution.environment import describe_environment
from regrad_bench.measure.garbage import quick_collections
from regrad_bench.measure.trainings import DENSE, Trainings
from regrad_bench.plugins.loading import describe_error
from regrad_bench.records import Cell, Recipe, Record, RuleSpec
from regrad_bench.tasks.modes import autocast_of
from regrad_bench.tasks.opaque_batch import OpaqueBatch
from regrad_bench.tasks.user.methods import described
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.catalog import build_treatment

Loss = Callable[[nn.Module, Any], Tensor]


def advise_on(
    model: nn.Module, batch: Any, loss: Loss, memory: float | None, optimizer: str
) -> Advice:
    check_arguments(model, batch, loss, memory, optimizer)
    warn_of_eval_mode(model)
    workload = LiveWorkload(_dense_cell(model, optimizer), model, batch, loss)
    with quick_collections(), left_alone(model, workload):
        return search(LiveScreening(workload), memory, needs_training_mode(model))


class _LiveBatch(OpaqueBatch):
    def __init__(self, value: Any, loss: Loss, device: torch.device) -> None:
        super().__init__(value, loss, lambda tensor: tensor.detach().clone())
        self._device = device

    @property
    def device(self) -> torch.device:
        return self._device

    def loss_of(self, model: nn.Module) -> Tensor:
        with autocast_of(model):
            loss = super().loss_of(model)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"loss(model, batch) gives {described(loss)}, not a scalar tensor.")
        return loss


@dataclass(frozen=True)
class LiveWorkload(Workload):
    kind = "A live model"
    original: nn.Module
    batch: Any
    loss: Loss

    def new_model(self) -> nn.Module:
        try:
            model = regrad.independent_copy(self.original)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"advise works on copies, and copying the model fails. {describe_error(error)}"
            ) from error
        return model.train() if needs_training_mode(model) else model

    def first_batch(self) -> _LiveBatch:
        return _LiveBatch(self.batch, self.loss, torch.device(self.cell.device))

    def seed_torch(self, seed: int) -> None:
        """Only the generators that `left_alone` puts back."""
        torch.default_generator.manual_seed(seed)
        if (device := torch.device(self.cell.device)).type != "cpu":
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)


def _dense_cell(model: nn.Module, optimizer: str) -> Cell:
    weight = next(each for each in model.parameters() if each.requires_grad)
    dtype = str(weight.dtype).removeprefix("torch.")
    recipe = Recipe(epochs=1, lr=1, seeds=(0,), optimizer=optimizer)  # steps are timed at rate 0
    if any(isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.sparse for x in model.modules()):
        recipe = replace(recipe, weight_decay=0)  # which torch cannot add to a sparse gradient
    name, device = type(model).__name__, str(weight.device)
    return Cell(name, "", 0, DENSE, (), "auto", device, dtype, batch=0, recipe=recipe)


class LiveScreening(Screening):
    def __init__(self, workload: LiveWorkload) -> None:
        self.cell, self._workload = workload.cell, workload
        self._environment = describe_environment("", threads=None)

    def run(self, cell: Cell, measures: frozenset[str], checked: bool = False) -> Record:
        record = self._record(cell, measures, checked)
        gc.collect()  # a copy with a rule is in a cycle, and so may be the frames of a failed step
        return record

    def _record(self, cell: Cell, measures: frozenset[str], checked: bool) -> Record:
        record, treatment = Record(cell, "ok", self._environment), build_treatment(cell.rule)
        stages = treatment.stages if checked else treatment.unchecked_stages
        workload = replace(self._workload, cell=cell)
        try:
            for further in stages(record, workload, measures, Trainings()):
                record = further
        except regrad.Unsupported as error:
            return replace(record, status="unsupported", reason=str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else describe_error(error)
            return replace(record, status="error", reason=reason)
        return record

    def layers_of(self, rule: RuleSpec) -> TakenLayers:
        return taken_layers(rule, self._workload)
