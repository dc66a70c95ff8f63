"""Run a model again without touching it, its inputs or the random state."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from regrad.nested import map_tensors


def independent_copy(model: nn.Module) -> nn.Module:
    """A deep copy, also of layers whose weight a hook computes (`torch.nn.utils.prune`)."""
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def detached(inputs: Any, convert: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """The same structure with new leaves, which need a gradient where the old tensors did."""
    return map_tensors(lambda t: convert(t.detach()).requires_grad_(t.requires_grad), inputs)


def call_on_copies(module: nn.Module, inputs: Any) -> Any:
    """Call with `(args, kwargs)`, cloned because the module may work in place."""
    args, kwargs = map_tensors(torch.clone, inputs)
    return module(*args, **kwargs)


@contextmanager
def same_randomness() -> Iterator[None]:
    """A block after which the random state is as before, so the next draws the same numbers."""
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        yield
