"""Graphs, optimizers and wrappers that still hold a parameter which pruning has replaced."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple
from weakref import finalize

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from regrad._torch.autograd import next_node_number
from regrad._torch.checkpointing import repeating
from regrad.core.sharding import in_process_group
from regrad.errors import Unsupported

HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_WRAP_AGAIN = (
    "Prune the wrapper's `.module` in the same way on every rank, then wrap it in a new "
    "DistributedDataParallel"
)

# A parameter does not know who holds it, so each step looks here for its own. Ids of live ones.
_replaced: set[int] = set()
_wrapper_checks: list[RemovableHandle] = []


class Replacement(NamedTuple):
    old: nn.Parameter
    new: nn.Parameter
    shrink: Callable[[Tensor], Tensor]


def refuse_wrapper(model: nn.Module) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise Unsupported(f"DistributedDataParallel cannot reduce resized layers. {_WRAP_AGAIN}")


def refuse_own_draws() -> None:
    """Ranks that drew different filters would go on with different optimizer state."""
    if in_process_group():
        raise Unsupported(
            "in a process group, each rank would draw its own random filters. Give a "
            "criterion function that draws from a generator with the same seed on every rank"
        )


def refuse_own_timings() -> None:
    if in_process_group():
        raise Unsupported(
            "in a process group, each rank would time its way to other widths. Give flops= instead"
        )


def retire(replacements: Iterable[Replacement]) -> None:
    """A graph that holds an old parameter feeds the new one. Other holders raise when used."""
    for old, new, shrink in replacements:
        old.grad = None
        for table in HOOK_TABLES:  # the user's hooks have moved on
            if getattr(old, table) is not None:
                setattr(old, table, None)
        if old.requires_grad:
            old.register_post_accumulate_grad_hook(partial(_hand_on, new, shrink))
            _refuse_recomputation(new)
        _replaced.add(id(old))
        finalize(old, _forget, id(old))
        _check_optimizers()
        if in_process_group() and not _wrapper_checks:
            _wrapper_checks.append(register_module_forward_pre_hook(_stop_wrapper))


def _refuse_recomputation(new: Tensor) -> None:
    """A reentrant checkpoint from before the pruning would repeat its pass on the new layers."""
    pruned_at = next_node_number()

    @unserializable_hook
    def first_gradient(_: Tensor) -> None:
        node = repeating()
        if isinstance(node, BackwardCFunction) and node._sequence_nr() < pruned_at:
            raise Unsupported(
                "filters were removed between this backward pass and its forward pass, which "
                "checkpointing would repeat with the smaller layers. Prune after backward()"
            )
        hook.remove()

    hook = new.register_hook(first_gradient)


def _forget(parameter_id: int) -> None:
    _replaced.discard(parameter_id)
    if not _replaced and _wrapper_checks:  # it slows the call of every module
        _wrapper_checks.pop().remove()


@cache
def _check_optimizers() -> None:
    register_optimizer_step_pre_hook(_stop_optimizer)


def _hand_on(new: Tensor, shrink: Callable[[Tensor], Tensor], old: Tensor) -> None:
    """The same as if the backward pass had come just before pruning."""
    grad, old.grad = old.grad, None
    if grad is None or not new.requires_grad:
        return
    if in_process_group() or grad.requires_grad:
        raise Unsupported(
            "filters were removed between this backward pass and its forward pass, which a process "
            "group and create_graph=True do not allow. Prune after backward()"
        )
    torch.autograd.backward(new, shrink(grad))


def _stop_wrapper(module: nn.Module, _: object) -> None:
    if isinstance(module, DistributedDataParallel) and _any_replaced(module._module_parameters):
        raise Unsupported(
            "filters were removed after this DistributedDataParallel was built, so it would not "
            "reduce their layers' gradients. Wrap its `.module` in a new one"
        )


def _stop_optimizer(optimizer: Optimizer, *_: object) -> None:
    if _replaced and any(_any_replaced(group["params"]) for group in optimizer.param_groups):
        raise Unsupported(
            f"this {type(optimizer).__name__} holds parameters that pruning has replaced, so it "
            "would not train their layers. Pass it as optimizer= when pruning, or build a new one"
        )


def _any_replaced(parameters: Iterable[Tensor]) -> bool:
    return not _replaced.isdisjoint(map(id, parameters))
