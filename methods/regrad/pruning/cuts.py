"""What one layer loses, and how its tensors and sizes follow from that."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from regrad.core.layers import is_linear, is_linear_layer, is_transposed_linear, label
from regrad.errors import Unsupported

Side = Literal["inputs", "outputs"]

Convolution = nn.modules.conv._ConvNd
ChannelNorm = nn.modules.batchnorm._NormBase  # batch and instance norm
_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Cut:
    """The channels that a layer loses, numbered as they were before.

    A layer that treats each channel on its own, such as batch norm, lists outputs only.
    """

    removed_outputs: tuple[int, ...]
    removed_inputs: tuple[int, ...]

    def removed(self, side: Side) -> tuple[int, ...]:
        return self.removed_inputs if side == "inputs" else self.removed_outputs


UNCUT = Cut((), ())


def is_resizable(layer: nn.Module) -> bool:
    return is_linear_layer(layer) or isinstance(layer, ChannelNorm | nn.PReLU)


def mixes_channels(layer: Any) -> bool:
    """Whether the layer's outputs are other channels than its inputs."""
    if isinstance(layer, Convolution):
        return not 1 < layer.groups == layer.in_channels == layer.out_channels
    return is_linear(layer)


def has_shared_slope(layer: nn.Module) -> bool:
    """Such a PReLU takes any number of channels, like a plain activation."""
    return isinstance(layer, nn.PReLU) and layer.num_parameters == 1


def groups(layer: Any) -> int:
    """How many equal blocks of channels must stay equal."""
    return layer.groups if isinstance(layer, Convolution) and mixes_channels(layer) else 1


def width(layer: nn.Module, side: Side) -> int:
    return getattr(layer, _size_names(layer, side)[0])


def channel_dim(layer: nn.Module) -> int:
    """Of the layer's input and output."""
    if isinstance(layer, Convolution):
        return -1 - len(layer.kernel_size)
    return -1 if is_linear(layer) else 1


def weight_by_channel(layer: Any, weight: Tensor, side: Side) -> Tensor:
    """A tensor of the weight's shape, with one row for each channel on that side."""
    if side == _row_side(layer):
        return weight.flatten(1)
    return weight.unflatten(0, (groups(layer), -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def check_cut(name: str, layer: nn.Module, cut: Cut) -> None:
    """Raise unless the cut leaves a valid layer."""
    where = f"layer {label(name)!r}"
    if not is_resizable(layer):
        raise Unsupported(f"{where} is a {type(layer).__name__}, which cannot be resized")
    if cut.removed_inputs and not mixes_channels(layer):
        raise ValueError(f"{where} treats each channel on its own, so it loses outputs only")
    sides: dict[Side, str] = {"outputs": "filter", "inputs": "input channel"}
    for side, noun in sides.items():
        removed, size = cut.removed(side), width(layer, side)
        if outside := [index for index in removed if not 0 <= index < size]:
            raise ValueError(f"{where} has {noun}s 0 to {size - 1}; {outside[0]} is out of range")
        if len(set(removed)) < len(removed):
            raise ValueError(f"{where} cannot lose the same {noun} twice")
        if len(removed) == size:
            raise ValueError(f"{where} would be left with no {noun}; keep at least one")
        block = size // groups(layer)
        lost = Counter(index // block for index in removed)
        if len({lost[group] for group in range(groups(layer))}) > 1:
            raise Unsupported(
                f"{where} is a convolution in {groups(layer)} groups of {block} {noun}s, and "
                "each group must lose equally many"
            )


def new_sizes(layer: nn.Module, cut: Cut) -> dict[str, int]:
    """The attributes, such as `out_channels`, that the cut changes."""
    sides: tuple[Side, ...] = ("inputs", "outputs") if mixes_channels(layer) else ("outputs",)
    return {
        name: width(layer, side) - len(cut.removed(side))
        for side in sides
        for name in _size_names(layer, side)
    }


def cut_tensors(layer: nn.Module, cut: Cut) -> Iterator[tuple[str, Tensor]]:
    """The layer's tensors that the cut changes, by attribute."""
    for name in _BY_CHANNEL if cut.removed_outputs else ("weight",):
        if (tensor := getattr(layer, name, None)) is not None:
            yield name, tensor


def slicer(layer: nn.Module, cut: Cut) -> Callable[[Tensor], Tensor]:
    """What is left of one of the layer's present tensors, or of its gradient or optimizer state."""
    mixes, count = mixes_channels(layer), groups(layer)
    rows, columns = cut.removed_outputs, cut.removed_inputs
    if _row_side(layer) == "inputs":
        rows, columns = columns, rows

    def sliced(tensor: Tensor) -> Tensor:
        if tensor.dim() == 1 or not mixes:
            return without(tensor, 0, cut.removed_outputs)
        # Each group of rows has its own columns. Torch-Pruning gives all the first group's.
        size = tensor.shape[1]
        blocks = [
            _drop(block, 1, [column % size for column in columns if column // size == group])
            for group, block in enumerate(_drop(tensor, 0, rows).chunk(count))
        ]
        return _laid_out_like(tensor, torch.cat(blocks) if len(blocks) > 1 else blocks[0])

    return lambda x: sliced(x.to_dense()).to_sparse(x.sparse_dim()) if x.is_sparse else sliced(x)


def without(tensor: Tensor, dim: int, removed: Collection[int]) -> Tensor:
    """A copy that lacks some indices along `dim`, in the same memory layout."""
    return _laid_out_like(tensor, _drop(tensor, dim, removed))


def _drop(tensor: Tensor, dim: int, removed: Collection[int]) -> Tensor:
    if not removed:
        return tensor.detach()
    kept = sorted(set(range(tensor.shape[dim])).difference(removed))
    return tensor.detach().index_select(dim, torch.tensor(kept, device=tensor.device))


def _laid_out_like(old: Tensor, new: Tensor) -> Tensor:
    # By strides, since a 1×1 weight counts as contiguous in either layout and yet steers torch.
    order = sorted(range(old.dim()), key=lambda dim: (-old.stride()[dim], -old.shape[dim]))
    return torch.empty_permuted(new.shape, order, dtype=old.dtype, device=old.device).copy_(new)


def _row_side(layer: nn.Module) -> Side:
    transposed = getattr(layer, "transposed", False) and mixes_channels(layer)
    return "inputs" if transposed or is_transposed_linear(layer) else "outputs"


def _size_names(layer: nn.Module, side: Side) -> tuple[str, ...]:
    if is_transposed_linear(layer):
        return ("nx" if side == "inputs" else "nf",)
    if isinstance(layer, nn.Linear):
        return ("in_features" if side == "inputs" else "out_features",)
    if mixes_channels(layer):
        return ("in_channels" if side == "inputs" else "out_channels",)
    if isinstance(layer, Convolution):
        return ("out_channels", "in_channels", "groups")
    return ("num_parameters" if isinstance(layer, nn.PReLU) else "num_features",)
