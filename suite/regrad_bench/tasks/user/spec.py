"""`--task mine.py:Class`, before it is loaded."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgspec
import torch
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.plugins.arguments import settings_for
from regrad_bench.plugins.digests import plugin_digests
from regrad_bench.plugins.labels import with_full_path
from regrad_bench.plugins.loading import find_plugin, plugin_name, split_name, threads_kept
from regrad_bench.plugins.seeding import seeded
from regrad_bench.records import Cell, Digests
from regrad_bench.tasks.spec import SUBSETS, TaskSpec, Tried
from regrad_bench.tasks.task import Task
from regrad_bench.tasks.user.datasets import TaskSplits, load_splits
from regrad_bench.tasks.user.methods import CheckedTask, blamed_on, defines
from regrad_bench.tasks.user.workload import TaskWorkload

MAX_METRIC_NAME = 40


class _Outline(NamedTuple):
    """What the class says. Planning makes no instance: a failing task costs only its cells."""

    defaults: dict[str, Any]
    has_metric: bool


@dataclass(frozen=True)
class UserTask(TaskSpec):
    measures = ("speed", "memory", "accuracy", "gradient_error")
    not_taken = ("model", "data", "size", *SUBSETS, "augment", "normalise")
    why_not_taken = "The task {task} brings its own model and data."

    @classmethod
    def defaults(cls, choice: Mapping[str, Any], tried: Tried) -> dict[str, Any]:
        return tried(_task_plugin, _outline, choice["task"]).defaults

    @classmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        text = choice["task"]
        if "accuracy" in choice["measure"] and not tried(_task_plugin, _outline, text).has_metric:
            raise UserError(f"The task {text} needs a method `metric` for measuring accuracy.")
        full = with_full_path(text)
        return cls(full, full), {"model": text, "data": text, "size": 0}

    def load(self, cell: Cell) -> TaskWorkload:
        task, splits = _opened(self.source)
        workload = TaskWorkload(cell, splits, task)
        workload.try_out()
        return workload

    def digests(self, cell: Cell, loading: bool) -> Digests:
        task, splits = _opened(self.source)

        def build() -> object:
            splits.train.reseed(torch.initial_seed())
            return task.model(), vars(task.task)

        return {
            "task": plugin_digests("task", self.source, build),
            "data": {f"{split.name} split": split.digest() for split in splits},
        }

    def layer_names_model(self, cell: Cell) -> nn.Module | None:
        try:
            return _opened(self.source)[0].model()
        except UserError:  # its cells will say so, and the others run
            return None

    @property
    def plugin(self) -> str | None:
        return _task_plugin(self.source)


def _task_plugin(text: str) -> str | None:
    return plugin_name("task", text, ())


def _class_and_settings(text: str) -> tuple[type[Task], Mapping[str, Any]]:
    where, (name, rest) = f"Task {text!r}", split_name(text)
    with seeded(0):  # a file may make its data as it is imported
        kind = find_plugin("task", name, ())
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"{where} is not a subclass of regrad_bench.Task.")
    if missing := [method for method in ("model", "data", "loss") if not defines(kind, method)]:
        raise UserError(f"{where} must define {' and '.join(missing)}.")
    settings = settings_for(kind, where, name, rest)
    try:
        inspect.signature(kind).bind(**settings)
    except TypeError as error:
        raise UserError(f"{where} is {error}. Set it after a colon, as name=value.") from error
    return kind, settings


def _outline(text: str) -> _Outline:
    kind, _ = _class_and_settings(text)
    try:  # only plain values may leave this process
        defaults = msgspec.convert(msgspec.to_builtins(kind.defaults), dict[str, Any])
    except (TypeError, msgspec.ValidationError) as error:
        raise UserError(f"The defaults of {text} must be a dict of plain values.") from error
    return _Outline(defaults, defines(kind, "metric"))


@lru_cache(maxsize=1)
def _opened(text: str) -> tuple[CheckedTask, TaskSplits]:
    """Once for a cell's digests and its measures. Each cell has a process of its own."""
    kind, settings = _class_and_settings(text)
    with seeded(0), threads_kept(), blamed_on(kind, "__init__"):
        task = CheckedTask(kind(**settings))
    splits = load_splits(task)
    name = task.task.metric_name
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_METRIC_NAME):
        raise UserError(
            f"{kind.__name__}.metric_name must be text of 1 to {MAX_METRIC_NAME} characters."
        )
    if not isinstance(task.task.higher_is_better, bool):
        raise UserError(f"{kind.__name__}.higher_is_better must be True or False.")
    return task, splits
