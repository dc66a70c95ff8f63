"""Grids: blocks of settings, read from TOML and from flags."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from regrad_bench.config.grid_file import BACKSLASH_ADVICE, read_tables
from regrad_bench.config.options import Options, flag_name
from regrad_bench.config.settings import Block
from regrad_bench.errors import UserError, unknown

DEFAULT_GRID = "quick"
MAX_CELLS = 10_000
MAX_NAMES = 1_000  # in a list that goes whole to each cell
# Before any settings. In "data\new", TOML has already read \n as a line end.
_BACKSLASH = re.compile(r"[^=]*[\\\b\t\n\f\r]")
_ONLY_FLAGS = ("reuse", "out", *(each.name for each in fields(Options)))
_SHIPPED = Path(__file__).with_name("grids")


def grid_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_blocks(
    grid: str | None, flags: Mapping[str, Any], kind: type[Block] = Block
) -> list[Block]:
    """The blocks of a grid, given by name or path. A flag replaces its key in every block."""
    blocks, cells, declarations = [], 0, kind.declarations()
    for where, table in _tables(grid, flags, list(declarations)):
        blocks.append(block := _block(table, where, kind))
        cells += math.prod(
            len(getattr(block, key)) for key, each in declarations.items() if not each.whole
        )
        if cells > MAX_CELLS:
            raise UserError(
                f"{where}: that makes {cells:,} cells, and the limit is {MAX_CELLS:,}. "
                "Split the grid into several runs."
            )
    return blocks


def _tables(
    grid: str | None, flags: Mapping[str, Any], keys: list[str]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each block's place, for messages, and its settings."""
    if grid is None and ("model" in flags or "task" in flags):
        yield "The flags", flags
        return
    grid = grid or DEFAULT_GRID
    shared = _read(grid)
    _check_keys(shared, [*keys, "block"])
    tables = shared.pop("block", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise UserError(f"Grid {grid}: start each block with a line [[block]].")
    for number, table in enumerate(tables, start=1):
        yield f"Grid {grid}, block {number}", {**shared, **table, **flags}


def _read(grid: str) -> dict[str, Any]:
    path = _SHIPPED / f"{grid}.toml" if grid in grid_names() else Path(grid)
    try:
        return read_tables(path, grid)
    except FileNotFoundError:
        beside = sorted(map(str, path.parent.glob("*.toml")))
        raise unknown("grid", grid, [*grid_names(), *beside]) from None
    except OSError as error:
        raise UserError(f"Grid {grid} cannot be read as TOML: {error}") from error


def _block(table: Mapping[str, Any], where: str, kind: type[Block]) -> Block:
    declarations = kind.declarations()
    _check_keys(table, list(declarations))
    lists = {key: v if isinstance(v, list | tuple) else [v] for key, v in table.items()}
    for key, values in lists.items():
        if not declarations[key].whole and not values:
            raise UserError(f"{where}: {key} is an empty list, which leaves no cell to run.")
        if declarations[key].whole and len(values) > MAX_NAMES:
            raise UserError(f"{where}: {key} has more than the limit of {MAX_NAMES:,} names.")
    if "model" not in table and "task" not in table:
        raise UserError(f"{where}: name a model or a task.")
    try:
        block = msgspec.convert(lists, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}: {error}") from error
    for key, declared in declarations.items():
        for value in filter(None, getattr(block, key)):
            if declared.most and value > declared.most:
                raise UserError(f"{where}: {key} is {declared.meaning}at most {declared.most:,}.")
            if declared.path and _BACKSLASH.match(value) and not os.path.lexists(value):
                raise UserError(f"{where}: {key} {value!r} has a backslash. {BACKSLASH_ADVICE}")
    return block


def _check_keys(table: Mapping[str, Any], known: list[str]) -> None:
    for key in table:
        if key in _ONLY_FLAGS:
            raise UserError(f"Unknown grid key {key!r}. Give it as the flag {flag_name(key)}.")
        if key not in known:
            raise unknown("grid key", key, known)
