"""Replacing a model's tensors by smaller ones, and its optimizers' state with them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.utils import parametrize

from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.pruning.cuts import Cut, check_cut, cut_tensors, new_sizes, slicer
from regrad.pruning.holders import HOOK_TABLES, Replacement

# Their state is one number for each weight. Shapes cannot tell: a preconditioner may be square too.
_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.SparseAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.ASGD,
    optim.Rprop,
)

Optimizers = optim.Optimizer | Sequence[optim.Optimizer] | None


def read_optimizers(given: Optimizers) -> list[optim.Optimizer]:
    optimizers: Any = given if isinstance(given, list | tuple) else [] if given is None else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if not isinstance(optimizer, _ELEMENTWISE):
            raise Unsupported(
                f"the state of {type(optimizer).__name__} cannot be sliced by filter. Prune "
                "without optimizer= and build a new one, or use one of "
                f"{', '.join(kind.__name__ for kind in _ELEMENTWISE)}"
            )
    return list(optimizers)


def check_cuts(model: nn.Module, cuts: Mapping[str, Cut]) -> None:
    """Raise unless each cut leaves a valid layer, and touches only that layer's plain tensors."""
    holders = Counter(
        id(tensor)
        for module in model.modules()
        for tensor in (*module._parameters.values(), *module._buffers.values())
    )
    for name, cut in cuts.items():
        layer = model.get_submodule(name)
        check_cut(name, layer, cut)
        check_own_weight(name, layer)
        for attribute, tensor in cut_tensors(layer, cut):
            where = f"the {attribute} of layer {label(name)!r}"
            if holders[id(tensor)] > 1:
                raise Unsupported(f"{where} is tied to another layer's, so it cannot be resized")
            if type(tensor) not in (Tensor, nn.Parameter):
                raise Unsupported(f"{where} is a {type(tensor).__name__}, which cannot be resized")


def check_own_weight(name: str, layer: nn.Module) -> None:
    if parametrize.is_parametrized(layer) or any(
        isinstance(vars(layer).get(attribute), Tensor) for attribute in ("weight", "bias")
    ):
        raise Unsupported(
            f"layer {label(name)!r} computes its weight or bias from other tensors, as with a "
            "parametrisation or torch.nn.utils.prune. Remove that before pruning"
        )


def resize(
    model: nn.Module,
    rounds: Iterable[Mapping[str, Cut]],
    optimizers: Sequence[optim.Optimizer] = (),
) -> list[Replacement]:
    """Make all the cuts, or after any exception none."""
    replacements: list[Replacement] = []
    with ExitStack() as undo, torch.inference_mode(False):
        for cuts in rounds:
            check_cuts(model, cuts)
            for name, cut in cuts.items():
                replacements += _resize_layer(
                    name, model.get_submodule(name), cut, optimizers, undo
                )
        undo.pop_all()
    return replacements


def _resize_layer(
    name: str, layer: nn.Module, cut: Cut, optimizers: Sequence[optim.Optimizer], undo: ExitStack
) -> list[Replacement]:
    shrink, replacements = slicer(layer, cut), []
    for attribute, old in cut_tensors(layer, cut):
        if not isinstance(old, nn.Parameter):
            _write(layer._buffers, attribute, shrink(old), undo)
            continue
        new = _successor(old, shrink)
        _write(layer._parameters, attribute, new, undo)
        replacements.append(Replacement(old, new, shrink))
        for optimizer in optimizers:
            _hand_over(name, optimizer, old, new, shrink, undo)
    for attribute, size in new_sizes(layer, cut).items():
        _write(vars(layer), attribute, size, undo)
    return replacements


def _successor(old: nn.Parameter, shrink: Callable[[Tensor], Tensor]) -> nn.Parameter:
    """A new object, because the graph of a loss that is still alive remembers the old shape."""
    new = nn.Parameter(shrink(old), old.requires_grad)
    vars(new).update(vars(old))
    if old.grad is not None:
        new.grad = shrink(old.grad)
    # The very same tables, so that the handles which the user holds still remove the hooks.
    for table in HOOK_TABLES:
        if (hooks := getattr(old, table)) is not None:
            setattr(new, table, hooks)
    return new


def _hand_over(
    name: str,
    optimizer: optim.Optimizer,
    old: Tensor,
    new: Tensor,
    shrink: Callable[[Tensor], Tensor],
    undo: ExitStack,
) -> None:
    for group in optimizer.param_groups:  # edited in place, since schedulers write to the groups
        for index, parameter in enumerate(group["params"]):
            if parameter is old:
                _write(group["params"], index, new, undo)
    if old not in optimizer.state:
        return
    state = dict(optimizer.state[old])
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == old.shape:
            state[key] = shrink(value)
        elif value.dim() if isinstance(value, Tensor) else isinstance(value, list | tuple | dict):
            raise Unsupported(
                f"{type(optimizer).__name__} keeps {key!r} for layer {label(name)!r}, which is "
                "not one number for each weight. Prune without optimizer= and build a new one"
            )
    undo.callback(setitem, optimizer.state, old, optimizer.state[old])
    undo.callback(optimizer.state.pop, new, None)
    del optimizer.state[old]
    optimizer.state[new] = state


def _write(table: Any, key: Any, value: object, undo: ExitStack) -> None:
    undo.callback(setitem, table, key, table[key])
    table[key] = value
