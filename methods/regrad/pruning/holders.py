"""Optimizers and wrappers that would go on with replaced parameters, without a word."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from regrad.errors import Unsupported

_WRAP_AGAIN = (
    "Prune the wrapper's `.module` in the same way on every rank, then wrap it in a new "
    "DistributedDataParallel"
)


def refuse_wrapper(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise Unsupported(f"DistributedDataParallel cannot reduce resized layers. {_WRAP_AGAIN}")


def refuse_own_draws(model: nn.Module) -> None:
    """Ranks that drew different filters would go on with different optimizer state."""
    if any(isinstance(holder, DistributedDataParallel) for holder in _holders(model)):
        raise Unsupported(
            "with DistributedDataParallel, each rank would draw its own random filters. Give a "
            "criterion function that draws from a generator with the same seed on every rank"
        )


@contextmanager
def stop_stale_holders(model: nn.Module) -> Iterator[None]:
    """Whatever holds a parameter that the block replaces will raise when it is next used."""
    before = dict(model.named_parameters())
    holders = _holders(model)
    yield
    replaced = [before[name] for name, new in model.named_parameters() if new is not before[name]]
    if not replaced:
        return
    for holder in holders:
        if isinstance(holder, DistributedDataParallel):
            holder.register_forward_pre_hook(_stop_wrapper)
        elif hasattr(holder, "_optimizer_step_pre_hooks") and _holds(holder, replaced):
            holder.register_step_pre_hook(partial(_stop_optimizer, list(map(ref, replaced))))


def _holders(model: nn.Module) -> list[Any]:
    # Neither a model nor a parameter knows who holds it, and the collector does.
    kinds = Optimizer, DistributedDataParallel
    alive = (found for found in gc.get_objects() if issubclass(type(found), kinds))
    return [holder for holder in alive if _holds(holder, model.parameters())]


def _holds(holder: Any, parameters: Iterable[Tensor | None]) -> bool:
    # One whose constructor failed may have no attributes.
    if isinstance(holder, Optimizer):
        held = [p for group in vars(holder).get("param_groups", ()) for p in group["params"]]
    else:
        held = list(holder.parameters()) if "_modules" in vars(holder) else []
    return not set(map(id, held)).isdisjoint(map(id, parameters))


def _stop_wrapper(*_: object) -> None:
    raise Unsupported(
        "filters were removed after this DistributedDataParallel was built, so it would not "
        "reduce their layers' gradients. Wrap its `.module` in a new one"
    )


def _stop_optimizer(replaced: list[ref[nn.Parameter]], optimizer: Optimizer, *_: object) -> None:
    if _holds(optimizer, (parameter() for parameter in replaced)):
        raise Unsupported(
            f"this {type(optimizer).__name__} holds parameters that pruning has replaced, so it "
            "would not train their layers. Pass it as optimizer= when pruning, or build a new one"
        )
