"""Which kind of task a cell's settings ask for."""

from collections.abc import Mapping
from typing import Any

from regrad_bench.plugins.loading import file_of
from regrad_bench.tasks.classification import Classification
from regrad_bench.tasks.random_tensors import RandomTensors
from regrad_bench.tasks.spec import TaskSpec
from regrad_bench.tasks.user.spec import UserTask

# The tasks that bring their own data, by the name that `--data` takes.
TASKS: dict[str, type[TaskSpec]] = {"random-tensors": RandomTensors}


def task_kind(choice: Mapping[str, Any]) -> type[TaskSpec]:
    # A built-in task's name comes with its model.
    if choice["task"] is not None and (file_of(choice["task"]) or choice["model"] is None):
        return UserTask
    return TASKS.get(choice["data"], Classification)
