"""What a plug-in has read from other files, such as weights, a mask or a configuration."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType

import numpy as np
import torch
from torch import Tensor, nn

import regrad
from regrad_bench.core.hashing import of_tensor, of_values

_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_OPENED = (nn.Module, regrad.Rule, regrad.CustomMethod)


def contents_of(build: Callable[[], object], builder: object) -> str:
    """A digest of the tensors and settings in what is built, and in the builder's globals.

    Random values are left out, since they differ between machines. They are those that differ
    between two seeds.
    """
    module = sys.modules.get(getattr(builder, "__module__", ""))
    loaded = {
        name: value
        for name, value in getattr(module, "__dict__", {}).items()
        if not name.startswith("__") and (type(value) is dict or _is_array(value))
    }

    def leaves(seed: int) -> dict[str, object]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return dict(_leaves([build(), loaded], "", set()))

    first, second = leaves(0), leaves(1)
    return of_values(
        (path, first[path]) for path in sorted(first) if second.get(path) == first[path]
    )


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype != object)


def _leaves(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor):
        if not (value.is_meta or nn.parameter.is_lazy(value)):
            yield f"{path}.shape", (tuple(value.shape), value.requires_grad)
            yield path, of_tensor(value)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield path, of_values([value.shape, value.tobytes()])
    elif isinstance(value, int | float) or (isinstance(value, str) and "/" not in value):
        yield path, value  # not a path, which changes when a project is moved
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, _OPENED):
            yield path, type(value).__name__
        for name, part in _parts(value):
            yield from _leaves(part, f"{path}.{name}", seen)


def _parts(value: object) -> list[tuple[object, object]]:
    """Other objects stay closed: a logger or a hook's handle would lead to the process's state."""
    if isinstance(value, dict):
        return [(key, part) for key, part in value.items() if isinstance(key, str)]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, partial):
        return [*enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        return list(enumerate(part for cell in value.__closure__ or () for part in _held(cell)))
    if isinstance(value, _OPENED) or (is_dataclass(value) and not isinstance(value, type)):
        attributes = getattr(value, "__dict__", {})
        return [(name, part) for name, part in attributes.items() if name not in _BOOKKEEPING]
    return []


def _held(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable has no value yet
        return []
