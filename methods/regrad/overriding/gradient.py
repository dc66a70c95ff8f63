"""Run one call of an op as it is, and connect its result to its inputs in another way."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from regrad._torch.dispatch import without_dispatch_modes
from regrad._torch.pytree import tree_leaves, tree_map_only
from regrad.core.ops import autocast_dtype
from regrad.core.ownership import copy_if_shared, new_alias
from regrad.core.tensors import base_of, expands, version
from regrad.errors import Unsupported
from regrad.overriding.spellings import TorchOp, inputs_of, works_in_place

Gradient: TypeAlias = Literal["identity"] | Callable[..., Any] | None


def run(name: str, gradient: Gradient, op: TorchOp, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or not any(map(_tracked, tree_leaves((args, kwargs)))):
        return op(*args, **kwargs)
    inputs = inputs_of(op, args, kwargs)
    target = inputs[0] if works_in_place(op, kwargs) else kwargs.get("out")
    if target is None:
        # Gradients stay on, since some ops round differently without them.
        value = tree_map_only(Tensor, Tensor.detach, op(*args, **kwargs))
        if value is None:
            raise Unsupported(f"override of {name}: the op returns no tensor")
        return value if gradient is None else _connect(name, gradient, value, inputs)

    if not isinstance(target, Tensor) or "foreach" in op.__name__:
        raise Unsupported(f"override of {name}: the op writes to several tensors")
    base = base_of(target)
    if base.is_leaf and base.requires_grad:
        raise RuntimeError(f"{name} cannot write to a leaf that requires grad, or to its view")
    if gradient is not None:
        _check_call(name, gradient, target, inputs)
        inputs = [x.clone() if _shares_memory(x, target) else x for x in inputs]
    with torch.no_grad():
        op(*args, **kwargs)
    value = target.detach().clone()
    if gradient is not None:
        value = _connect(name, gradient, value, inputs)
    with without_dispatch_modes():  # or selective checkpointing may keep the write, and skip it
        _replace_history(target, value)
    return target


def _replace_history(target: Tensor, value: Tensor) -> None:
    """`target.copy_(value)`, without the zeros that it sends through all that made the target."""
    base = base_of(target)
    fills_base = base.numel() * base.itemsize == base.untyped_storage().nbytes() == value.nbytes
    if base.retains_grad or not (base is target or (fills_base and base.dtype == value.dtype)):
        target.copy_(value)
    elif base is target:
        target.detach_().copy_(value)
    else:  # a view cannot be detached, and takes no later write unless its base has a history
        base.detach_().copy_(value.requires_grad_().as_strided(base.shape, base.stride()))


def _connect(name: str, gradient: Gradient, value: Any, inputs: list[Any]) -> Tensor:
    _check_call(name, gradient, value, inputs)
    for x in filter(_tracked, inputs):
        if not callable(gradient) and not expands(x.shape, value.shape):
            raise Unsupported(
                f'override of {name}: "identity" cannot pass a gradient of shape '
                f"{list(value.shape)} to an input of shape {list(x.shape)}. Give a function"
            )
    return _Overridden.apply(_Call(name, gradient, value), *inputs)


def _check_call(name: str, gradient: Gradient, value: Any, inputs: list[Any]) -> None:
    if not isinstance(value, Tensor):
        raise Unsupported(
            f"override of {name}: this call returns a {type(value).__name__}, and only None can "
            "override an op that does not return one tensor"
        )
    if not (value.is_floating_point() or value.is_complex()):
        raise Unsupported(f"override of {name}: its {value.dtype} result cannot have a gradient")
    if inspect.isfunction(gradient):
        try:
            inspect.signature(gradient).bind(None, *inputs)
        except TypeError as error:
            raise TypeError(
                f"override of {name}: the function must take the gradient and this call's "
                f"{len(inputs)} input(s): {error}"
            ) from None


@dataclass(frozen=True)
class _Call:
    name: str
    gradient: Any
    value: Tensor  # passed in here so that autograd does not take it for an input


class _Overridden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> Tensor:
        ctx.op_name, ctx.gradient = call.name, call.gradient
        ctx.set_materialize_grads(False)
        if callable(call.gradient):
            ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
            ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
            dtype = autocast_dtype(call.value)
            ctx.autocast = dtype and (call.value.device.type, dtype)
        # Autograd refuses to write to a view that is made here. A write would change the input.
        is_view = any(_shares_memory(x, call.value) for x in inputs)
        return torch.ops.aten.alias(call.value) if is_view else call.value

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or not callable(ctx.gradient):
            # Autograd sums over broadcast dimensions and casts.
            return None, *(grad if needed else None for needed in ctx.needs_input_grad[1:])
        saved = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        inputs = [number if x is None else x for x, number in saved]
        found = _checked_gradients(ctx, grad, inputs)
        found = [g if g is grad else new_alias(g) for g in found]
        return None, *(g if g is grad else copy_if_shared(g) for g in found)


def _checked_gradients(ctx: Any, grad: Tensor, inputs: list[Any]) -> list[Tensor | None]:
    """Call the user's function, and raise for the mistakes that autograd would let through."""
    where, needs = f"override of {ctx.op_name}", ctx.needs_input_grad[1:]
    versions = [(x, version(x)) for x in (grad, *inputs) if isinstance(x, Tensor)]
    with torch.autocast(*ctx.autocast) if ctx.autocast else nullcontext():
        returned = ctx.gradient(grad, *inputs)
    if any(version(x) != before for x, before in versions):
        raise ValueError(
            f"{where}: the function changed the gradient or an input in place, and other ops may "
            "share that tensor. Work on a clone"
        )
    found = returned if isinstance(returned, tuple | list) else (returned,)
    if len(found) != len(inputs):
        raise ValueError(
            f"{where}: the function returned {len(found)} value(s); expected {len(inputs)}, a "
            "gradient or None for each input"
        )
    for index, (given, x) in enumerate(zip(found, inputs, strict=True)):
        if needs[index] and given is not None:
            _check_returned(f"{where}, input {index}", given, x, grad)
    return [g if needed else None for g, needed in zip(found, needs, strict=True)]


def _check_returned(where: str, given: object, x: Tensor, grad: Tensor) -> None:
    """A gradient is like its input, or like the result where the op broadcast or cast that."""
    if not isinstance(given, Tensor):
        raise TypeError(
            f"{where}: the function returned a {type(given).__name__}; expected a tensor or None"
        )
    result_shape = grad.shape if expands(x.shape, grad.shape) else x.shape
    for what, found, allowed in (
        ("shape", list(given.shape), (list(x.shape), list(result_shape))),
        ("dtype", given.dtype, (x.dtype, grad.dtype)),
        ("device", given.device, (x.device, grad.device)),
    ):
        if found not in allowed:
            expected = " or ".join(dict.fromkeys(map(str, allowed)))
            raise ValueError(
                f"{where}: the function returned a gradient of {what} {found}; expected {expected}"
            )


def _tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _shares_memory(value: Any, tensor: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout == tensor.layout == torch.strided
    return dense and value.untyped_storage() is tensor.untyped_storage()
