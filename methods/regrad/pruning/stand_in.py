"""Copies of a model to trace and try cuts on, so that the model itself never runs."""

import copy
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from regrad._torch.compiler import compiler_is_loaded
from regrad._torch.pytree import tree_leaves
from regrad.core.containers import tensors_in
from regrad.core.copies import WITHOUT_RULES, call_on_copies, same_randomness
from regrad.errors import Unsupported
from regrad.pruning.cuts import ChannelNorm

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs

_HOOK_TABLES = {name for name in vars(nn.Module()) if "hooks" in name}
_DROPOUTS = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)


def read_examples(given: Any) -> list[Inputs]:
    if isinstance(given, list) and not given:
        raise ValueError("the list of examples is empty")
    return list(map(_as_inputs, given if isinstance(given, list) else [given]))


def _as_inputs(example: Any) -> Inputs:
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if isinstance(example, tuple) else (example,)), {}


def stand_in(model: nn.Module) -> nn.Module:
    """A deep copy with no hook, no rule, no gradient and nothing frozen."""
    substitutes: dict[Any, Any] = {WITHOUT_RULES: None}
    for module in model.modules():
        for name, value in vars(module).items():
            if name in _HOOK_TABLES:
                substitutes[id(value)] = OrderedDict()
            else:
                substitutes |= {id(tensor): _fresh(tensor) for tensor in tensors_in(value)}
    try:
        return copy.deepcopy(model, substitutes)
    except Exception as error:
        raise Unsupported(
            f"pruning traces a copy of the model, and copying fails: {error}"
        ) from error


def _fresh(tensor: Tensor) -> Tensor:
    fresh = tensor.detach().clone()
    if not isinstance(tensor, nn.Parameter):
        return fresh.requires_grad_(tensor.requires_grad)
    if fresh.numel() == 1 and not fresh.any():  # a gate that starts shut would hide its branch
        fresh.fill_(1)
    return nn.Parameter(fresh, requires_grad=fresh.is_floating_point())


class Steady(TorchFunctionMode):
    """Takes out the randomness that depends on a width, and notes what ran on what."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[str] = []
        self.argument_ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        if func in (torch.rand_like, torch.randn_like) and args:
            return torch.full_like(args[0], 0.5, **kwargs or {})
        self.functions.append(getattr(func, "__name__", ""))
        if self.functions[-1] != "__get__":  # a dtype or a device
            self.argument_ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


def run(twin: nn.Module, inputs: Inputs, training: bool) -> tuple[list[Tensor], Steady]:
    """A stand-in's output tensors, and what it ran for them.

    Training mode is for the branches that it opens, such as auxiliary heads. Layers stay in eval
    mode, where they take a batch of one and draw nothing.
    """
    for module in twin.modules():
        module.training = training and bool(module._modules) and not isinstance(module, ChannelNorm)
    state = random.getstate()
    try:
        with same_randomness(), Steady() as steady:
            output = call_on_copies(twin, inputs)
    finally:
        random.setstate(state)
    return _output_tensors(output), steady


def _output_tensors(output: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif is_dataclass(leaf):
            found += _output_tensors(vars(leaf))
    return found


@contextmanager
def only_stand_ins_run(model: nn.Module) -> Iterator[None]:
    """A block in which nothing is compiled, and a copy that calls back into `model` is stopped."""

    def stop(*_: object) -> None:
        raise Unsupported(
            "a copy of the model still calls the original's layers, as it does when `forward` "
            "was replaced by a closure. Put the original `forward` back while pruning"
        )

    with ExitStack() as stack:
        if compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(stop, prepend=True))
        yield
