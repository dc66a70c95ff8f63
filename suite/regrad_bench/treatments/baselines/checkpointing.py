"""Activation checkpointing on any model, placed as a user would place it."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import regrad
from regrad_bench.measure.layers import LAYER_TYPES

_LAYERS = tuple(LAYER_TYPES.values())


def checkpoint_blocks(model: nn.Module) -> None:
    """Recompute each block of the outermost Sequentials and ModuleLists during backward."""
    containers = list(_outermost_containers(model))
    if not containers:
        raise regrad.Unsupported(
            "checkpointing finds its blocks in a Sequential or a ModuleList, and the model has none"
        )
    for container in containers:
        if isinstance(container, nn.Sequential):
            vars(container)["forward"] = partial(_run_segments, _segments(container))
        else:
            for block in container.children():
                vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)


def _outermost_containers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward:
        yield module
    else:
        for child in module.children():
            yield from _outermost_containers(child)


def _segments(sequence: nn.Sequential) -> list[nn.Sequential]:
    """One for each block, or for each √n of n bare layers. None starts with an op in place."""
    bare = math.ceil(math.sqrt(sum(isinstance(module, _LAYERS) for module in sequence)))
    segments, room = [nn.Sequential()], 0
    for module in sequence:
        is_layer = isinstance(module, _LAYERS)
        if (is_layer and not room) or (not is_layer and _holds_layer(module)):
            segments.append(nn.Sequential())
            room = bare if is_layer else 0
        room -= is_layer
        segments[-1].append(module)
    return segments


def _holds_layer(module: nn.Module) -> bool:
    return any(isinstance(inner, _LAYERS) for inner in module.modules())


def _run_segments(segments: Sequence[nn.Sequential], x: Tensor) -> Tensor:
    x = segments[0](x)  # what comes before the first layer
    for segment in segments[1:]:
        x = checkpoint(segment, x, use_reentrant=False)
    return x
