"""Batches of any structure: whatever `copy.deepcopy` can follow."""

import copy
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = Tensor | str | bytes | int | float | complex | torch.dtype | torch.device | None


def leaves(value: Any, seen: dict[int, object] | None = None) -> Iterator[Any]:
    """The tensors, arrays and plain values in it, with its keys, in a fixed order."""
    seen = {} if seen is None else seen
    if isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
        yield value
    elif isinstance(value, type | FunctionType | BuiltinFunctionType):
        yield value.__qualname__
    elif id(value) not in seen:
        seen[id(value)] = value  # kept alive, or its id could be used again
        for part in _parts(value):
            yield from leaves(part, seen)


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return [len(value), *value]
    if type(value) is dict:
        return [len(value), *value, *value.values()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    state = value.__reduce_ex__(4)[1:]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def distinct_tensors(structure: Any) -> list[Tensor]:
    return list({id(x): x for x in leaves(structure) if isinstance(x, Tensor)}.values())


def copy_with(structure: Any, tensors: list[Tensor], change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy, with `change(tensor)` in place of each of its `tensors`."""
    return copy.deepcopy(structure, {id(tensor): change(tensor) for tensor in tensors})
