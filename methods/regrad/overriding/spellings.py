"""One name and one order of inputs for all the ways in which torch lets an op be written."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_testing_overrides, resolve_name

from regrad._torch.dispatch import OPS_MODULE, OpOverload, OpOverloadPacket
from regrad._torch.pytree import tree_leaves
from regrad.errors import Unsupported

TorchOp = Callable[..., Any]

_ALIASES = {
    "abs": "absolute",
    "acos": "arccos",
    "acosh": "arccosh",
    "add": "radd iadd",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "cat": "concat concatenate",
    "clamp": "clip",
    "det": "linalg_det",
    "diagonal": "linalg_diagonal",
    "digamma": "psi",
    "div": "divide true_divide truediv rtruediv itruediv rdiv idiv",
    "floor_divide": "floordiv rfloordiv ifloordiv",
    "ge": "greater_equal",
    "gt": "greater",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "inverse": "linalg_inv",
    "le": "less_equal",
    "lgamma": "gammaln",
    "lt": "less",
    "matmul": "linalg_matmul rmatmul",
    "matrix_exp": "linalg_matrix_exp",
    "matrix_power": "linalg_matrix_power",
    "movedim": "moveaxis",
    "mul": "multiply rmul imul",
    "mvlgamma": "multigammaln",
    "ne": "not_equal",
    "neg": "negative",
    "orgqr": "linalg_householder_product",
    "outer": "ger",
    "pinverse": "linalg_pinv",
    "pow": "rpow ipow",
    "remainder": "mod rmod imod",
    "sigmoid": "expit",
    "slogdet": "linalg_slogdet",
    "sub": "subtract rsub isub",
    "transpose": "swapaxes swapdims",
    "trapezoid": "trapz",
    "trunc": "fix",
    "vstack": "row_stack",
}
_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
_ARITHMETIC = {"add", "sub", "mul", "div", "floor_divide", "remainder", "pow"}
_REFLECTED = {"rsub", "rdiv", "rtruediv", "rfloordiv", "rmod", "rpow", "rmatmul"}
_AUGMENTED = {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"}
# torch.X and torch.nn.functional.X take their tensors in different orders.
_FUNCTIONAL_ORDER = {"batch_norm", "instance_norm", "embedding", "embedding_bag"}


def name_of(op: TorchOp) -> str:
    """The name that all spellings of the op share."""
    word = _word(op)
    return _NAMES.get(word, word)


def check_op(op: object) -> None:
    """Refuse what is not an op, since no call of it would ever be seen."""
    if isinstance(op, OpOverload | OpOverloadPacket):
        return
    if not (
        callable(op)
        and resolve_name(op)
        and (op in get_testing_overrides() or hasattr(torch.ops.aten, name_of(op)))
    ):
        raise TypeError(
            f"override cannot see calls of {op!r}. It takes torch ops, such as torch.round, "
            "torch.Tensor.round or torch.nn.functional.relu"
        )


def names_of_call(op: TorchOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """The ops that this call is one of, the most specific first."""
    name = name_of(op)
    if name == "hardtanh" and (kwargs.get("min_val"), kwargs.get("max_val")) == (0, 6):
        return "relu6", name  # as nn.ReLU6 calls it
    if name in ("max", "min") and isinstance(args[1] if args[1:] else kwargs.get("other"), Tensor):
        return f"{name}imum", name
    if name in ("clamp_min", "clamp_max"):
        return name, "clamp"
    return (name,)


def inputs_of(op: TorchOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The call's tensors in the op's own order. Both operands of arithmetic count, as numbers."""
    name = name_of(op)
    if name in _FUNCTIONAL_ORDER and not inspect.isfunction(op):
        raise Unsupported(f"override takes {name} only as torch.nn.functional.{name}")
    keywords = [keyword for keyword in kwargs if keyword != "out"]
    if len(keywords) > 1:
        order = _parameters(op, keywords)
        keywords.sort(key=lambda keyword: order.index(keyword) if keyword in order else len(order))
    values = [*args, *(kwargs[keyword] for keyword in keywords)]
    if _word(op) in _REFLECTED or op is Tensor.where:
        values[:2] = values[1::-1]
    if name in _ARITHMETIC:
        return tree_leaves(values[:2])
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def works_in_place(op: TorchOp, kwargs: dict[str, Any]) -> bool:
    written = _written(op)
    if written.endswith("_") and not written.endswith("__"):
        if _changes_geometry(written):
            raise Unsupported(
                f"override cannot take {written}, which reshapes a tensor in place. "
                f"Use {written[:-1]}"
            )
        return True
    return bool(kwargs.get("inplace")) or _word(op) in _AUGMENTED


def _written(op: TorchOp) -> str:
    return getattr(op, "__name__", "").partition(".")[0]  # an overload is named "round.default"


def _word(op: TorchOp) -> str:
    namespace = getattr(op, "__module__", None) or ""
    if namespace.startswith(OPS_MODULE) and namespace != f"{OPS_MODULE}aten":
        return f"{namespace.removeprefix(OPS_MODULE)}::{_written(op)}"
    return _written(op).strip("_").removeprefix("special_").removeprefix("foreach_")


def _overloads(written: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, written, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


@cache
def _changes_geometry(written: str) -> bool:
    return any(torch.Tag.inplace_view in overload.tags for overload in _overloads(written))


def _parameters(op: TorchOp, keywords: list[str]) -> list[str]:
    """The op's parameter names in order. Built-in ops have them only in their schemas."""
    if inspect.isfunction(op):
        return list(inspect.signature(op).parameters)
    packet: Any = getattr(op, "overloadpacket", op)
    overloads = (
        [getattr(packet, overload) for overload in packet.overloads()]
        if isinstance(packet, OpOverloadPacket)
        else _overloads(_written(op))
    )
    orders = [
        [
            name
            for argument in overload._schema.arguments
            for name in (("self", "input") if argument.name == "self" else (argument.name,))
        ]
        for overload in overloads
    ]
    return max(orders, key=lambda order: len(set(order) & set(keywords)), default=[])
