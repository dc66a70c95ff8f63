"""Grids: blocks of settings, read from TOML and from flags."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from regrad_bench.config.grid_file import BACKSLASH_ADVICE, read_tables
from regrad_bench.errors import UserError, unknown

DEFAULT_GRID = "quick"
MAX_CELLS = 10_000
MAX_COUNTS = {
    "size": 8_192,
    "batch": 10_000_000,
    "epochs": 100_000,
    "seeds": 1_000,
    "iterations": 1_000_000,
    "images": 10_000_000,
}
MAX_NAMES = 1_000  # in a list that goes whole to each cell
_PATH_KEYS = ("model", "data", "rule", "method", "victims")
# Before any settings. In "data\new", TOML has already read \n as a line end.
_BACKSLASH = re.compile(r"[^=]*[\\\b\t\n\f\r]")
_ONLY_FLAGS = ("threads", "reuse", "out", "timeout", "layout", "workers", "slurm")
_SHIPPED = Path(__file__).with_name("grids")

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Rate = Annotated[float, msgspec.Meta(gt=0, le=1e30)]  # the upper bound shuts out inf


@dataclass(frozen=True)
class Block:
    """One cell for each combination of values; `WHOLE_KEYS` apply whole to each cell."""

    model: tuple[str, ...]
    data: tuple[str | None, ...] = (None,)  # None: the shipped data set
    size: tuple[_Count | None, ...] = (None,)  # None: the data's own
    rule: tuple[str, ...] = ("topk:keep=0.05",)
    method: tuple[str, ...] = ("auto",)
    device: tuple[str, ...] = ("cpu",)
    dtype: tuple[str, ...] = ("float32",)
    batch: tuple[_Count, ...] = (64,)
    epochs: tuple[_Count, ...] = (3,)
    lr: tuple[_Rate, ...] = (0.05,)
    seeds: tuple[_Count, ...] = (3,)  # how many: seeds 0, 1, ...
    layers: tuple[str, ...] = ()
    measure: tuple[str, ...] = ("speed", "memory")
    optimizer: tuple[str, ...] = ("sgd",)
    test_at: tuple[str, ...] = ("end",)
    augment: tuple[bool, ...] = (False,)
    normalise: tuple[bool, ...] = (True,)
    victims: tuple[str, ...] = ()  # with these, a cell is an attack on a pretrained `model`
    iterations: tuple[_Count, ...] = (100,)
    images: tuple[_Count | None, ...] = (None,)  # how many to attack; None: all


KEYS = [field.name for field in fields(Block)]
WHOLE_KEYS = ("layers", "measure", "victims")
PRODUCT_KEYS = [key for key in KEYS if key not in WHOLE_KEYS]


def grid_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_blocks(grid: str | None, flags: Mapping[str, Any]) -> list[Block]:
    """The blocks of a grid, given by name or path. A flag replaces its key in every block."""
    blocks, cells = [], 0
    for where, table in _tables(grid, flags):
        blocks.append(block := _block(table, where))
        cells += math.prod(len(getattr(block, key)) for key in PRODUCT_KEYS)
        if cells > MAX_CELLS:
            raise UserError(
                f"{where}: that makes {cells:,} cells, and the limit is {MAX_CELLS:,}. "
                "Split the grid into several runs."
            )
    return blocks


def _tables(grid: str | None, flags: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each block's place, for messages, and its settings."""
    if grid is None and "model" in flags:
        yield "The flags", flags
        return
    grid = grid or DEFAULT_GRID
    shared = _read(grid)
    _check_keys(shared, [*KEYS, "block"])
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


def _block(table: Mapping[str, Any], where: str) -> Block:
    _check_keys(table, KEYS)
    lists = {key: v if isinstance(v, list | tuple) else [v] for key, v in table.items()}
    for key, values in lists.items():
        if key in PRODUCT_KEYS and not values:
            raise UserError(f"{where}: {key} is an empty list, which leaves no cell to run.")
        if key in WHOLE_KEYS and len(values) > MAX_NAMES:
            raise UserError(f"{where}: {key} has more than the limit of {MAX_NAMES:,} names.")
    try:
        block = msgspec.convert(lists, Block)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}: {error}") from error
    for key, most in MAX_COUNTS.items():
        if any(count > most for count in filter(None, getattr(block, key))):
            meaning = "how many to train with, and " if key == "seeds" else ""
            raise UserError(f"{where}: {key} is {meaning}at most {most:,}.")
    for key in _PATH_KEYS:
        for value in filter(None, getattr(block, key)):
            if _BACKSLASH.match(value) and not os.path.lexists(value):
                raise UserError(f"{where}: {key} {value!r} has a backslash. {BACKSLASH_ADVICE}")
    return block


def _check_keys(table: Mapping[str, Any], known: list[str]) -> None:
    for key in table:
        if key in _ONLY_FLAGS:
            raise UserError(f"Unknown grid key {key!r}. Give it as the flag --{key}.")
        if key not in known:
            raise unknown("grid key", key, known)
