"""Grids: blocks of settings, read from TOML and from flags."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec

from regrad_bench.errors import UserError, unknown

DEFAULT_GRID = "quick"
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
    if grid is None and "model" in flags:
        return [_block(flags, "The flags")]
    grid = grid or DEFAULT_GRID
    shared = _read(grid)
    for key in shared:
        if key not in (*KEYS, "block"):
            raise unknown("grid key", key, [*KEYS, "block"])
    tables = shared.pop("block", [{}])
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise UserError(f"Grid {grid}: start each block with a line [[block]].")
    return [
        _block({**shared, **table, **flags}, f"Grid {grid}, block {number}")
        for number, table in enumerate(tables, start=1)
    ]


def _read(grid: str) -> dict[str, Any]:
    path = _SHIPPED / f"{grid}.toml" if grid in grid_names() else Path(grid)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        beside = sorted(map(str, path.parent.glob("*.toml")))
        raise unknown("grid", grid, [*grid_names(), *beside]) from None
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"Grid {grid} cannot be read as TOML: {error}") from error


def _block(table: Mapping[str, Any], where: str) -> Block:
    lists = {key: v if isinstance(v, list | tuple) else [v] for key, v in table.items()}
    for key, values in lists.items():
        if key not in KEYS:
            raise unknown("grid key", key, KEYS)
        if key in PRODUCT_KEYS and not values:
            raise UserError(f"{where}: {key} is an empty list, which leaves no cell to run.")
    try:
        return msgspec.convert(lists, Block)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}: {error}") from error
