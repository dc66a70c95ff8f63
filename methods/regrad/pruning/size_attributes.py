"""Finding the attributes, such as `num_heads`, that a module's code uses as a tensor's size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from regrad._torch.pytree import tree_leaves
from regrad.core.tensors import TensorEdge, edge_of
from regrad.pruning.channels import as_sizes
from regrad.pruning.dependency_groups import Slot


class _Size(int):
    """An integer that knows where it is kept. Other arithmetic than this gives a plain one."""

    slot: Slot
    parts = 1  # of this size, in what the slot holds

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is not int or other < 1 or self % other:
            return int(self) // other
        part = _Size(int(self) // other)
        part.slot, part.parts = self.slot, self.parts * other
        return part


class SizeUse(NamedTuple):
    """The slot counts a tensor's first `length` entries along `dim`, `parts` times over."""

    slot: Slot
    edge: TensorEdge
    dim: int
    length: int
    parts: int


def mark_sizes(name: str, module: nn.Module, twin: nn.Module, uses: list[SizeUse]) -> None:
    """Make the twin's integers tell which of the module's they are."""
    for attribute, value in list(vars(twin).items()):
        if sizes := [_Size(each) for each in as_sizes(value)]:
            for position, size in enumerate(sizes):
                size.slot = Slot(name, module, attribute, position)
            vars(twin)[attribute] = sizes[0] if isinstance(value, int) else type(value)(sizes)

    def note_width(transformer: Any, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            slot = Slot(name, module, "d_model", 0)
            uses.append(SizeUse(slot, edge_of(output), -1, int(transformer.d_model), 1))

    if isinstance(twin, nn.Transformer):  # it checks its inputs against this, which no op shows
        twin.register_forward_hook(note_width)


def size_uses(function: str, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[SizeUse]:
    """Of marked integers, in one call of a torch function."""
    for size, tensor, dim in _sizes(function, args, kwargs, result):
        if (
            isinstance(size, _Size)
            and isinstance(tensor, Tensor)
            and size > 0
            and tensor.requires_grad
        ):
            yield SizeUse(size.slot, edge_of(tensor), dim % tensor.dim(), int(size), size.parts)


def _sizes(
    function: str, args: Any, kwargs: dict[str, Any], result: Any
) -> Iterator[tuple[object, object, int]]:
    if function == "__getitem__" and args:
        yield from _bounds(*args)
        return
    given = [*args[1:], *kwargs.values()]
    if function in ("view", "reshape", "expand"):
        yield from ((size, result, dim) for dim, size in enumerate(tree_leaves(given)))
    elif function == "unflatten" and isinstance(first := kwargs.get("dim", given[0]), int):
        sizes = kwargs.get("sizes", given[-1])
        yield from ((size, result, dim) for dim, size in enumerate(sizes, first % args[0].dim()))
    elif function in ("layer_norm", "rms_norm") and isinstance(given[0], tuple | list):
        yield from ((size, result, dim) for dim, size in enumerate(given[0], -len(given[0])))
    elif function in ("split", "split_with_sizes"):
        dim = kwargs.get("dim", args[2] if len(args) > 2 else 0)
        parts = zip(tree_leaves(given[0]), result, strict=False)
        yield from ((size, part, dim) for size, part in parts)
    elif function in ("conv1d", "conv2d", "conv3d"):
        yield kwargs.get("groups", args[6] if len(args) > 6 else 1), result, 1


def _bounds(tensor: Tensor, index: object) -> Iterator[tuple[object, object, int]]:
    entries = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not None]
    dim = 0
    for number, entry in enumerate(entries):
        if entry is Ellipsis:
            dim = number - len(entries)
        elif isinstance(entry, slice):
            yield from ((bound, tensor, dim) for bound in (entry.start, entry.stop))
        dim += 1
