"""Find and replace the tensors in what a layer takes and returns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from regrad._torch.pytree import tree_leaves, tree_map_only


def tensors_by_path(value: object, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in nested tuples, lists, dicts and dataclasses, under a dotted path."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_by_path(item, f"{path}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from tensors_by_path(item, f"{path}.{index}")
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from tensors_by_path(getattr(value, field.name, None), f"{path}.{field.name}")


def tensors_in(structure: Any) -> list[Tensor]:
    """Each tensor in nested tuples, lists and dicts, once."""
    if isinstance(structure, Tensor):
        return [structure]
    return list({id(x): x for x in tree_leaves(structure) if isinstance(x, Tensor)}.values())


def swapped(structure: Any, old: Tensor, new: Tensor) -> Any:
    """With `new` in place of `old`. A structure that does not hold it stays the same object."""
    if structure is old:
        return new
    if not any(tensor is old for tensor in tensors_in(structure)):
        return structure
    return tree_map_only(Tensor, lambda tensor: new if tensor is old else tensor, structure)


def map_tensors(fn: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """With `fn` of each tensor. One that stands in several places, as in attention, stays one."""
    mapped = {id(tensor): fn(tensor) for tensor in tensors_in(structure)}
    return tree_map_only(Tensor, lambda tensor: mapped[id(tensor)], structure)
