"""From a block to the settings of its cells."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import product
from typing import Any

from regrad_bench.config.settings import Block
from regrad_bench.errors import unknown
from regrad_bench.records import Cell, Recipe


def check_values(block: Block) -> None:
    for key, declared in block.declarations().items():
        choices = declared.choices() if callable(declared.choices) else declared.choices
        for value in getattr(block, key):
            if choices is not None and value not in choices:
                raise unknown(key, value, choices)
            if declared.check:
                declared.check(value)


def combinations(block: Block) -> Iterator[dict[str, Any]]:
    """Each cell's value of each setting."""
    lists = {
        key: [getattr(block, key)] if declared.whole else getattr(block, key)
        for key, declared in block.declarations().items()
    }
    return (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def cell_of(choice: Mapping[str, Any]) -> Cell:
    """Each field takes the setting of its name."""

    def named(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
        return {each.name: values[each.name] for each in fields(kind) if each.name in values}

    budgets = {1.0, *map(float, choice["budgets"])}
    if len(budgets) > 1 and min(budgets) == 1:  # dense with fewer steps is the rival to beat
        budgets.add(0.5)
    lists = {
        "seeds": tuple(range(choice["seeds"])),
        "budgets": tuple(sorted(budgets)),
        "tune": tuple(sorted({*map(float, choice["tune"])} - {1.0})),
    }
    recipe = Recipe(**named(Recipe, {**choice, **lists}))
    return Cell(**named(Cell, {**choice, "recipe": recipe}))
