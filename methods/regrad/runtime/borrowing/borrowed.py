"""A layer's weight or bias in the hands of another module, which may never call the layer.

For one pass, it follows what is computed from the parameter. Where that meets the data, the op runs
as a call of the layer, under its rules. A penalty or an average of parameters never does, and so
sees them as they are stored.
"""

import weakref
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from regrad._torch.autograd import in_function_forward
from regrad._torch.dispatch import python_body, without_subclasses
from regrad._torch.pytree import tree_leaves, tree_map_only
from regrad.core.layers import label
from regrad.core.tensors import expands, version
from regrad.errors import Unsupported
from regrad.runtime.borrowing.loans import BorrowedOp, Loan, Owner, Parameters, versions_of

_VIEWS = {"T", "mT", "data"}
_REARRANGING = _VIEWS | {
    *("t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze"),
    *("unsqueeze", "contiguous", "clone", "detach", "__getitem__", "narrow", "select", "flip"),
    *("chunk", "split", "unbind", "to", "type", "type_as", "float", "half", "bfloat16", "double"),
}
# Only the first tensor's values matter; another gives a dtype, a device or a shape.
_BY_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_BOOKKEEPING = {
    *("__get__", "__set__", "__delete__", "__deepcopy__", "__reduce_ex__", "backward", "grad"),
    *("register_hook", "retain_grad", "new", "equal", "allclose"),
}
_RANDOM = ("dropout", "bernoulli", "normal", "multinomial", "gumbel", "rrelu")
_ATTENTION = python_body(F.multi_head_attention_forward)


class Borrowed(Tensor):
    loan: Loan

    @staticmethod
    def of(loan: Loan) -> Tensor:
        if type(loan.value) not in (Tensor, nn.Parameter) or loan.value.is_sparse:
            return loan.value
        with without_subclasses():
            alias = loan.value.as_subclass(Borrowed)
            # Ops work on the loan's value, so only code that is out of sight reaches this node.
            if alias.grad_fn is not None:
                name = loan.lender.name
                alias.grad_fn.register_prehook(lambda _: _refuse_unseen_use(name))
        alias.loan = loan
        return alias

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_dispatch)(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


def lend(lender: Owner, name: str, parameter: Tensor, token: object) -> Tensor:
    """`token` lives as long as the pass that reads the parameter."""
    _unwrap_on_assignment()
    roots, in_pass = {name: parameter}, weakref.ref(token)
    loan = Loan(lender, parameter, roots, versions_of(roots), in_pass, in_function_forward())
    alias = Borrowed.of(loan)
    if alias is not parameter:
        alias._is_param = isinstance(parameter, nn.Parameter)
    return alias


def plain(structure: Any) -> Any:
    """With each borrowed tensor as it is without a rule."""
    return tree_map_only(Borrowed, lambda x: x.loan.value, structure)


def settled(tensor: Borrowed) -> Tensor:
    """As an ordinary tensor under its layer's rules, for code that ignores subclasses."""
    return _dispatch(torch.ops.aten.alias.default, (tensor,), {}, data=True)


def without_loans(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(settled(x) if isinstance(x, Borrowed) else x for x in inputs)


def _dispatch(function: Any, args: Any, kwargs: Any, data: bool = False) -> Any:
    if function is F.multi_head_attention_forward and _ATTENTION:  # it would come as one op
        return _ATTENTION(*args, **kwargs)
    name = getattr(function, "__name__", "")
    if name == "__get__" and getattr(function.__self__, "__name__", "") in _VIEWS:
        name = function.__self__.__name__
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    loans = [x.loan for x in tensors if isinstance(x, Borrowed) and _is_live(x)]
    if not loans or _leaves_values_unread(name, tensors[0]):
        result = function(*plain(args), **plain(kwargs))
        return args[0] if name == "requires_grad_" else result  # nn.Parameter checks the type

    op = _as_op(function, args, kwargs, name, loans[0].lender)
    others = [] if name in _BY_TEMPLATE else [x for x in tensors if not _is_live(x)]
    foreign = len(op.loans) < len(loans) or any(isinstance(x, nn.Parameter) for x in others)
    others = [x for x in plain(others) if not isinstance(x, nn.Parameter)]
    shapes = [loan.value.shape for loan in loans]
    if others and not any(shapes):  # a penalty joins the loss
        return function(*plain(args), **plain(kwargs))
    data = data or any(op.is_product or _is_data(tensor, shapes) for tensor in others)
    if others or data or foreign:
        result = loans[0].lender.meet(op, data)
        if result is not NotImplemented:
            return result

    result = function(*plain(args), **plain(kwargs))
    widened = others and getattr(result, "shape", None) not in (*shapes, ())
    if foreign or widened:
        for lender in {loan.lender for loan in loans}:
            lender.lost_track(op, result)
        return result
    is_snapshot = name == "clone" and not result.requires_grad and torch.is_grad_enabled()
    if data or is_snapshot or any(result is tensor for tensor in others):
        return result
    return _derived(op, result)


def _is_live(tensor: Tensor) -> bool:
    if not isinstance(tensor, Borrowed) or tensor.loan.expired:
        return False
    return tensor.loan.in_function or not in_function_forward()  # or a Function was handed it


def _as_op(function: Any, args: Any, kwargs: Any, name: str, lender: Owner) -> BorrowedOp:
    def unwrap(tensor: Borrowed) -> object:
        loan = tensor.loan
        if not _is_live(tensor):
            return loan.value
        # Attention's projections share one bias. Another layer's tensor is dispatched again.
        shared = loan.lender.host is lender.host and "weight" not in loan.roots
        return loan if shared or loan.lender is lender else tensor

    return BorrowedOp(function, tree_map_only(Borrowed, unwrap, (args, kwargs)), name)


def _leaves_values_unread(name: str, first: Tensor) -> bool:
    """Whether the op only looks at the parameter or writes to it."""
    if name in _BOOKKEEPING or name.endswith("_like") or name.startswith("new_"):
        return True
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return writes if isinstance(first, Borrowed) else name in _BY_TEMPLATE


def _is_data(tensor: Tensor, shapes: list[torch.Size]) -> bool:
    """Otherwise it only modifies the parameter, as a mask, a scale or an anchor does."""
    if tensor.is_nested or not any(expands(tensor.shape, shape) for shape in shapes):
        return True
    return tensor.dim() > 0 and tensor.grad_fn is not None


def _derived(op: BorrowedOp, result: Any) -> Any:
    loans, roots, parts = op.loans, op.roots, tree_leaves(result)
    if not any(isinstance(x, Tensor) for x in parts):
        return result
    rearranged = op.name in _REARRANGING and all(loan.rearranged for loan in loans)
    grad_enabled = torch.is_grad_enabled()

    def wrap(value: Tensor) -> Tensor:
        if same := next((loan for loan in loans if loan.value is value), None):
            return Borrowed.of(same)
        index, before = next(i for i, x in enumerate(parts) if x is value), version(value)

        def remake(parameters: Parameters) -> Tensor:
            watched = value._backward_hooks or value.retains_grad
            if watched or version(value) != before or any(word in op.name for word in _RANDOM):
                raise Unsupported(
                    f"layer {label(loans[0].lender.name)!r}: its parent hooks a tensor made of "
                    "its parameter, or changes one in place or at random, which cannot be repeated "
                    "under the rule. Call the layer, or leave it out of layers="
                )
            with torch.set_grad_enabled(grad_enabled and torch.is_grad_enabled()):
                return tree_leaves(op.run(parameters))[index]

        made = {"value": value, "remake": remake, "rearranged": rearranged, "made_at": before}
        return Borrowed.of(replace(loans[0], roots=roots, versions=versions_of(roots), **made))  # type: ignore[arg-type]

    return tree_map_only(Tensor, wrap, result)


@cache
def _unwrap_on_assignment() -> None:
    """A pass may tie weights. The module is to get the parameter itself."""

    def unwrapped(module: nn.Module, name: str, parameter: Tensor) -> Any:
        if not isinstance(parameter, Borrowed):
            return None
        value = parameter.loan.value
        return (
            value if isinstance(value, nn.Parameter) else nn.Parameter(value, value.requires_grad)
        )

    register_module_parameter_registration_hook(unwrapped)


def _refuse_unseen_use(name: str) -> None:
    raise Unsupported(
        f"layer {label(name)!r}: its parent hands its parameter to an autograd.Function or a "
        "compiled op, where the rule cannot follow. Call the layer, or leave it out of layers="
    )
