"""Calls of a task's methods. What goes wrong in one is told with the user's file and line."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import regrad
from regrad_bench.errors import UserError
from regrad_bench.models.freshness import reuse_problem
from regrad_bench.plugins.loading import describe_error, threads_kept, user_line
from regrad_bench.tasks.modes import autocast_of
from regrad_bench.tasks.task import Task


def defines(kind: type[Task], method: str) -> bool:
    return getattr(kind, method) is not getattr(Task, method)


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


@contextmanager
def blamed_on(kind: type[Task], method: str, during: str = "") -> Iterator[None]:
    """An error that came through none of the user's lines gets the method's first."""
    try:
        yield
    except (UserError, regrad.Unsupported):
        raise
    except (Exception, SystemExit) as error:
        name = f"{kind.__name__}.{method}" if user_line(error) else _located(kind, method)
        raise UserError(f"{name} fails{during}: {describe_error(error)}") from error


def _located(kind: type[Task], method: str) -> str:
    code = getattr(inspect.unwrap(getattr(kind, method)), "__code__", None)
    place = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
    return f"{kind.__name__}.{method}{place}"


@dataclass(frozen=True)
class CheckedTask:
    """A task whose results are as `Task` says."""

    task: Task

    def defines(self, method: str) -> bool:
        return defines(type(self.task), method)

    def running(self, method: str, during: str = "") -> Any:
        return blamed_on(type(self.task), method, during)

    def mistake(self, method: str, complaint: str) -> UserError:
        return UserError(f"{_located(type(self.task), method)} {complaint}")

    def model(self) -> nn.Module:
        with self.running("model"), threads_kept():
            model = self.task.model()
        if not isinstance(model, nn.Module):
            raise self.mistake("model", f"gives {described(model)}, not a torch.nn.Module.")
        if not list(model.parameters()):
            raise self.mistake("model", "gives a model without parameters.")
        if problem := reuse_problem(model, "method"):
            raise self.mistake("model", problem)
        return model

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        with self.running("loss"), autocast_of(model):
            loss = self.task.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise self.mistake("loss", f"gives {described(loss)}, not a scalar tensor.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise self.mistake(
                "loss", "gives a tensor without a gradient: it is detached, or the model is frozen."
            )
        return loss.squeeze() if loss.ndim else loss

    def metric(self, model: nn.Module, batch: Any, count: int) -> Tensor:
        with self.running("metric"), autocast_of(model):
            given = self.task.metric(model, batch)
        wanted = f"not one number for each of the batch's {count} examples."
        try:
            values = torch.as_tensor(given, device="cpu").detach().double()
        except (TypeError, ValueError, RuntimeError):
            raise self.mistake("metric", f"gives {described(given)}, {wanted}") from None
        # A squeeze() leaves no dimension of a last batch with one example.
        if values.numel() != count or (values.ndim and len(values) != count):
            raise self.mistake("metric", f"gives values of shape {tuple(values.shape)}, {wanted}")
        return values.reshape(count)
