"""Modes, subclasses and transforms: who sees an op, and how to get past them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

TorchDispatchMode = _python_dispatch.TorchDispatchMode
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
OPS_MODULE = "torch._ops."  # the start of the `__module__` of either

function_modes, pop_mode, push_mode = _get_current_function_mode_stack, _pop_mode, _push_mode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
has_storage = torch._C._has_storage
in_functorch_transform = torch._C._are_functorch_transforms_active
stock_attention = torch._C._nn.scaled_dot_product_attention

_PYTHON_OPS = ("torch.nn.functional", "torch.functional")
_NO_DISPATCH = dict.fromkeys(
    ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"),
    lambda *_: False,
)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_vectorized(grad: Tensor) -> bool:
    """As under `jacobian(vectorize=True)`, `is_grads_batched=True` and `torch.func.vmap`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad)


def uncached() -> AbstractContextManager[Any]:
    """For ops that a recomputation may not repeat, or whose results are written in place.

    A selective checkpoint caches the results of ops, and hands them back in the same order.
    """
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    caches = _CachingTorchDispatchMode | _CachedTorchDispatchMode
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    caching = any(isinstance(mode, caches) for mode in modes)
    return without_dispatch_modes() if caching else nullcontext()


@contextmanager
def own_ops() -> Iterator[None]:
    """A block whose ops neither a tensor's subclass nor a selective checkpoint sees."""
    with uncached(), without_subclasses():
        yield


def python_body(op: Callable[..., Any]) -> Callable[..., Any] | None:
    """One of torch's Python functions, without the dispatch to modes that it starts with."""
    if not isinstance(op, FunctionType) or op.__globals__.get("__name__") not in _PYTHON_OPS:
        return None
    if _NO_DISPATCH.keys().isdisjoint(op.__code__.co_names):
        return None
    scope = op.__globals__ | _NO_DISPATCH
    body = FunctionType(op.__code__, scope, op.__name__, op.__defaults__, op.__closure__)
    body.__kwdefaults__ = op.__kwdefaults__
    return body
