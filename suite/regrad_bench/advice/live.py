"""A model that a user holds, as a workload. Cells run on copies, in the user's own process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import regrad
from regrad_bench.advice.candidates import TakenLayers, taken_layers
from regrad_bench.advice.result import Advice
from regrad_bench.advice.search import Screening, search
from regrad_bench.config.choices import optimizers
from regrad_bench.errors import UserError, unknown
from regrad_bench.execution.environment import describe_environment
from regrad_bench.measure.trainings import DENSE, Trainings
from regrad_bench.plugins.loading import describe_error
from regrad_bench.plugins.seeding import random_state_kept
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
    _check_arguments(model, batch, loss)
    if memory is not None and not (isinstance(memory, Real) and memory > 0):
        raise UserError(f"memory must be a number of bytes above 0, such as 2e9, not {memory!r}.")
    if optimizer not in optimizers():
        raise unknown("optimizer", str(optimizer), optimizers())
    workload = LiveWorkload(_dense_cell(model, optimizer), model, batch, loss)
    with left_alone(workload):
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
        model = regrad.independent_copy(self.original)
        return model.train() if needs_training_mode(model) else model

    def first_batch(self) -> _LiveBatch:
        return _LiveBatch(self.batch, self.loss, torch.device(self.cell.device))

    def seed_torch(self, seed: int) -> None:
        """Only the generators that `left_alone` puts back."""
        torch.default_generator.manual_seed(seed)
        if (device := torch.device(self.cell.device)).type != "cpu":
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)


def needs_training_mode(model: nn.Module) -> bool:
    """As after `from_pretrained`. Where only some modules are in eval mode, that is meant."""
    return not any(module.training for module in model.modules())


def _dense_cell(model: nn.Module, optimizer: str) -> Cell:
    weight = next(each for each in model.parameters() if each.requires_grad)
    dtype = str(weight.dtype).removeprefix("torch.")
    recipe = Recipe(epochs=1, lr=1, seeds=(0,), optimizer=optimizer)  # steps are timed at rate 0
    name, device = type(model).__name__, str(weight.device)
    return Cell(name, "", 0, DENSE, (), "auto", device, dtype, batch=0, recipe=recipe)


def _check_arguments(model: object, batch: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {described(model)}.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel, torch._dynamo.OptimizedModule
    if isinstance(model, wrappers):
        raise UserError(f"Give the model itself, not the {type(model).__name__} around it.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy layers. Run it once, so that they get their weights.")
    if not any(each.requires_grad for each in model.parameters()):
        raise UserError("No parameter of the model requires a gradient.")
    if len(devices := {str(each.device) for each in model.parameters()}) > 1 or "meta" in devices:
        raise UserError(f"The weights must be on one real device, not on {sorted(devices)}.")
    if isinstance(batch, DataLoader | Dataset | Iterator):
        raise UserError(f"batch must be one batch, as next(iter(loader)), not {described(batch)}.")
    if isinstance(loss, nn.modules.loss._Loss) or not callable(loss):
        raise UserError(
            f"loss must be a function of (model, batch) that runs the model, not {described(loss)}."
        )


@contextmanager
def left_alone(workload: LiveWorkload) -> Iterator[None]:
    """Try a dense step. After the block, the random state and all gradients are as before."""
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(workload.cell.device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for tensor in _other_trained_tensors(workload):
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        yield


def _other_trained_tensors(workload: LiveWorkload) -> list[Tensor]:
    """Those that the loss holds itself, such as a learned temperature."""
    model, original = workload.model(), workload.original
    buffers = [(buffer, buffer.detach().clone()) for buffer in original.buffers()]
    try:
        leaves = _leaves(workload.first_batch().loss_of(model))
    finally:  # a loss that ignores its argument has run the original
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
    if leaves & set(original.parameters()):
        raise UserError(
            "loss(model, batch) uses the original model. It must use only its argument, a copy."
        )
    if not leaves & (own := set(model.parameters())):
        raise UserError("loss(model, batch) gives no gradient to the model that it is handed.")
    return list(leaves - own)


def _leaves(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


class LiveScreening(Screening):
    def __init__(self, workload: LiveWorkload) -> None:
        self.cell, self._workload = workload.cell, workload
        self._environment = describe_environment("", threads=None)

    def run(self, cell: Cell, measures: frozenset[str]) -> Record:
        record, treatment = Record(cell, "ok", self._environment), build_treatment(cell.rule)
        stages = treatment.unchecked_stages if measures else treatment.stages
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
