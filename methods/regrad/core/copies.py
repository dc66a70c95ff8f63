"""Run a model again without touching it, its inputs or the random state."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from regrad.core.containers import map_tensors
from regrad.errors import Unsupported

R = TypeVar("R")

# In the memo of `deepcopy`, it leaves off the rules that a copy would carry.
WITHOUT_RULES = object()


def independent_copy(model: nn.Module) -> nn.Module:
    """Copy a model, without any of its rules.

    Unlike `copy.deepcopy`, it also works where a hook computes a weight (`torch.nn.utils.prune`).

    Args:
        model: The model.

    Returns:
        A deep copy.

    Raises:
        Unsupported: FSDP has sharded the model.

    Examples:
        >>> layer, x = nn.Linear(4, 4), torch.randn(2, 4)
        >>> dense = layer(x)
        >>> with regrad.apply(layer, regrad.StraightThrough(torch.round, on="weight")):
        ...     torch.equal(layer(x), dense), torch.equal(regrad.independent_copy(layer)(x), dense)
        (False, True)
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
        raise Unsupported(
            "this runs on copies of the model, and one that FSDP has sharded cannot be copied. "
            "Call it before fully_shard"
        )
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, {**computed, WITHOUT_RULES: None})  # type: ignore[dict-item]


def copy_of_rule(rule: R, *shared: object) -> R:
    """With a state of its own, unless it holds something that cannot be copied, such as a lock."""
    try:
        return copy.deepcopy(rule, {id(each): each for each in shared})
    except (TypeError, RuntimeError):
        return copy.copy(rule)


def detached(inputs: Any, convert: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """The same structure with new leaves, which need a gradient where the old tensors did."""
    return map_tensors(lambda t: convert(t.detach()).requires_grad_(t.requires_grad), inputs)


def call_on_copies(module: nn.Module, inputs: Any) -> Any:
    """Call with `(args, kwargs)`, cloned because the module may work in place."""
    args, kwargs = map_tensors(torch.clone, inputs)
    return module(*args, **kwargs)


@contextmanager
def same_buffers(module: nn.Module) -> Iterator[None]:
    """A block after which running statistics, or a spectral norm's vectors, are as before."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in module.named_buffers():
            if name in before:
                buffer.data = before[name]


@contextmanager
def same_randomness() -> Iterator[None]:
    """A block after which the random state is as before, so the next draws the same numbers."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cuda"
    backend = torch.get_device_module(kind)
    # Reading a generator would start a backend that holds no tensor yet. MPS needs no start.
    in_use = accelerator is not None and getattr(backend, "is_initialized", lambda: True)()
    with torch.random.fork_rng(range(backend.device_count() if in_use else 0), device_type=kind):
        yield
