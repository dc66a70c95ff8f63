"""What a task decides of the settings that were not given."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from regrad_bench.config.cells import check_values, combinations
from regrad_bench.config.grid import load_blocks
from regrad_bench.config.settings import Block
from regrad_bench.errors import UserError, unknown
from regrad_bench.plugins.loading import group_of, installed, plugin_name
from regrad_bench.records import Recipe
from regrad_bench.tasks.named import NAMED_TASKS, check_fixed
from regrad_bench.tasks.spec import TaskSpec, Tried
from regrad_bench.tasks.user.spec import UserTask

_KEYS = ["batch", "layers", *(x.name for x in fields(Recipe) if x.name not in UserTask.not_taken)]


def settled(
    block: Block, given: Mapping[str, Any], tried: Tried
) -> tuple[type[TaskSpec], dict[str, Any]]:
    """A cell's kind of task and its settings: the block's, else a named task's, else its kind's."""
    choice, open_keys = dict(given), {key for key in given if not block.is_given(key)}

    def fill(defaults: Mapping[str, Any]) -> None:
        choice.update({key: defaults[key] for key in defaults if key in open_keys})
        open_keys.difference_update(defaults)

    if (name := choice["task"]) in NAMED_TASKS:
        fill(NAMED_TASKS[name])
        check_fixed(choice)
    elif name is not None and not plugin_name("task", name, ()):
        raise unknown("task", name, [*NAMED_TASKS, *installed(group_of("task"))])
    kind = block.task_kind(choice)
    if idle := [key for key in kind.not_taken if getattr(block, key) != getattr(Block, key)]:
        raise UserError(f"{kind.why_not_taken.format_map(choice)} Leave out {' and '.join(idle)}.")
    if block.budgets != Block.budgets or block.tune:  # they mean nothing without it
        fill({"measure": (*choice["measure"], "accuracy")})
    fill(_checked_defaults(kind, choice, tried))
    fill(kind.schedule(choice, tried))
    return kind, choice


def _checked_defaults(
    kind: type[TaskSpec], choice: Mapping[str, Any], tried: Tried
) -> dict[str, Any]:
    defaults = kind.defaults(choice, tried)
    if kind is not UserTask:
        return defaults
    try:
        for key in defaults:
            if key not in _KEYS:
                raise unknown("setting", key, _KEYS)
        (block,) = load_blocks(None, {"task": choice["task"], **defaults})
        check_values(block)
        values, *others = combinations(block)
        if others:
            raise UserError("give each setting one value.")
    except UserError as error:
        cause = str(error).removeprefix("The flags: ")
        raise UserError(f"The defaults of {choice['task']}: {cause}") from error
    return {key: values[key] for key in defaults}
