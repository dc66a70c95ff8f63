"""Find the tensors in what a layer takes and returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

from torch import Tensor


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
