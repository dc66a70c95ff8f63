"""The settings that a user's task suggests get the checks that flags get."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from regrad_bench.config.cells import check_values, combinations
from regrad_bench.config.grid import load_blocks
from regrad_bench.errors import UserError, unknown
from regrad_bench.records import Recipe
from regrad_bench.tasks.spec import TaskSpec, Tried
from regrad_bench.tasks.user.spec import NOT_TAKEN, UserTask

_KEYS = ["batch", "layers", *(each.name for each in fields(Recipe) if each.name not in NOT_TAKEN)]


def checked_defaults(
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
