"""Which kind of task a cell's settings ask for."""

from collections.abc import Mapping
from typing import Any

from regrad_bench.tasks.classification import Classification
from regrad_bench.tasks.fine_tuning import FineTuning, is_pretrained
from regrad_bench.tasks.named import NAMED_TASKS
from regrad_bench.tasks.random_tensors import RandomTensors
from regrad_bench.tasks.spec import TaskSpec
from regrad_bench.tasks.user.spec import UserTask

# The tasks that bring their own data, by the name that `--data` takes.
TASKS: dict[str, type[TaskSpec]] = {"random-tensors": RandomTensors}


def task_kind(choice: Mapping[str, Any]) -> type[TaskSpec]:
    if choice["task"] is not None and choice["task"] not in NAMED_TASKS:
        return UserTask
    if choice["data"] in TASKS:
        return TASKS[choice["data"]]
    return FineTuning if is_pretrained(choice["model"]) else Classification
