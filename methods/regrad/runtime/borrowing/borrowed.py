"""A layer's weight or bias in the hands of another module, which may never call the layer.

It follows what is made of the parameter. Where that meets the data, the op runs as a call of the
layer, under its rules. A penalty on the parameter alone never does, and so stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from regrad.errors import Unsupported
from regrad.core.layers import label
from regrad.core.tensors import expands, version

# The tensors that stand in for the layer's "weight" and "bias".
Parameters = dict[str, Any]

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


class Lender(Protocol):
    host: torch.nn.Module

    @property
    def name(self) -> str: ...

    def meet(self, op: "Op", data: bool) -> Any:
        """The op's result under the layer's rules, or NotImplemented where they do not apply."""


@dataclass(frozen=True)
class Loan:
    lender: Lender
    value: Tensor  # as it is without a rule
    roots: Parameters  # the parameters that it is made of
    versions: tuple[int | None, ...]  # theirs, when they were lent
    remake: Callable[[Parameters], Tensor] | None  # None for a parameter itself
    rearranged: bool = True  # no more than that, so that a mask can follow
    made_at: int | None = None  # the value's version

    @property
    def modified(self) -> bool:
        return self.remake is not None and version(self.value) != self.made_at

    @property
    def stale(self) -> bool:
        """A snapshot that has outlived a step is no longer the layer's weight."""
        return self.remake is not None and self.versions != _versions(self.roots)

    def made_of(self, parameters: Parameters) -> Tensor:
        if all(parameters[name] is root for name, root in self.roots.items()):
            return self.value
        return self.remake(parameters) if self.remake else parameters[next(iter(self.roots))]


@dataclass(frozen=True)
class Op:
    """One call of a torch function on what one layer has lent."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a Loan for each of those tensors
    name: str

    @property
    def loans(self) -> list[Loan]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Loan)]

    @property
    def roots(self) -> Parameters:
        return {name: root for loan in self.loans for name, root in loan.roots.items()}

    def run(self, parameters: Parameters) -> Any:
        args, kwargs = tree_map_only(Loan, lambda loan: loan.made_of(parameters), self.arguments)
        return self.function(*args, **kwargs)


class Borrowed(Tensor):
    loan: Loan

    @staticmethod
    def of(loan: Loan) -> Tensor:
        if type(loan.value) not in (Tensor, torch.nn.Parameter) or loan.value.is_sparse:
            return loan.value
        with torch._C.DisableTorchFunctionSubclass():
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


def lend(lender: Lender, name: str, parameter: Tensor) -> Tensor:
    roots = {name: parameter}
    alias = Borrowed.of(Loan(lender, parameter, roots, _versions(roots), None))
    if alias is not parameter:
        alias._is_param = isinstance(parameter, torch.nn.Parameter)
    return alias


def plain(structure: Any) -> Any:
    """With each borrowed tensor as it is without a rule."""
    return tree_map_only(Borrowed, lambda x: x.loan.value, structure)


def settled(tensor: Borrowed) -> Tensor:
    """As an ordinary tensor under its layer's rules, for code that ignores subclasses."""
    return _dispatch(torch.ops.aten.alias.default, (tensor,), {}, data=True)


def _dispatch(function: Any, args: Any, kwargs: Any, data: bool = False) -> Any:
    if function is F.multi_head_attention_forward:
        return _without_dispatch(function)(*args, **kwargs)
    name = getattr(function, "__name__", "")
    if name == "__get__" and getattr(function.__self__, "__name__", "") in _VIEWS:
        name = function.__self__.__name__
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    lenders = [x.loan.lender for x in tensors if isinstance(x, Borrowed) and not x.loan.stale]
    if not lenders or _leaves_values_unread(name, tensors[0]):
        return function(*plain(args), **plain(kwargs))

    def unwrap(tensor: Borrowed) -> object:  # another layer's tensor comes here again
        loan = tensor.loan
        # Attention's projections share one bias.
        shared = loan.lender.host is lenders[0].host and "weight" not in loan.roots
        return loan.value if loan.stale else loan if shared or loan.lender is lenders[0] else tensor

    op = Op(function, tree_map_only(Borrowed, unwrap, (args, kwargs)), name)
    others = [x for x in tree_leaves(op.arguments) if isinstance(x, Tensor)]
    shapes = [loan.value.shape for loan in op.loans]
    if name in _BY_TEMPLATE:
        others = []
    elif others and not any((*shapes, *(x.shape for x in others))):  # a penalty joins the loss
        return function(*plain(args), **plain(kwargs))
    data = data or any(_is_data(tensor, shapes) for tensor in others)
    if others or data:
        result = lenders[0].meet(op, data)
        if result is not NotImplemented:
            return result
    result = op.run(op.roots)
    if data or any(result is tensor for tensor in others):
        return result
    return _derived(op, result)


def _leaves_values_unread(name: str, first: Tensor) -> bool:
    """Whether the op only looks at the parameter or writes to it."""
    if name in _BOOKKEEPING or name.endswith("_like") or name.startswith("new_"):
        return True
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return writes if isinstance(first, Borrowed) else name in _BY_TEMPLATE


def _is_data(tensor: Tensor, shapes: list[torch.Size]) -> bool:
    """Otherwise it only modifies the parameter, as a mask, a scale or an anchor does."""
    if isinstance(tensor, Borrowed) or tensor.is_nested:
        return True
    fits = any(expands(tensor.shape, shape) for shape in shapes)
    return not fits or (tensor.dim() > 0 and tensor.grad_fn is not None)


def _derived(op: Op, result: Any) -> Any:
    loans = op.loans
    if not any(isinstance(x, Tensor) for x in tree_leaves(result)):
        return result
    rearranged = op.name in _REARRANGING and all(loan.rearranged for loan in loans)
    lender, roots, parts = loans[0].lender, op.roots, tree_leaves(result)

    def wrap(value: Tensor) -> Tensor:
        if same := next((loan for loan in loans if loan.value is value), None):
            return Borrowed.of(same)
        index, before = next(i for i, x in enumerate(parts) if x is value), version(value)

        def remake(parameters: Parameters) -> Tensor:
            if version(value) != before or any(word in op.name for word in _RANDOM):
                raise Unsupported(
                    f"layer {label(lender.name)!r}: its parent changes a copy of its parameter in "
                    "place or at random, which cannot be repeated under the rule. Call the layer, "
                    "or leave it out of layers="
                )
            return tree_leaves(op.run(parameters))[index]

        loan = Loan(lender, value, roots, _versions(roots), remake, rearranged, before)
        return Borrowed.of(loan)

    return tree_map_only(Tensor, wrap, result)


def _versions(roots: Parameters) -> tuple[int | None, ...]:
    return tuple(map(version, roots.values()))


@cache
def _without_dispatch(function: Any) -> Callable[..., Any]:
    """The body of one of torch's Python functions, which would hand itself over as one op."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def _refuse_unseen_use(name: str) -> None:
    raise Unsupported(
        f"layer {label(name)!r}: its parent hands its parameter to an autograd.Function or a "
        "compiled op, where the rule cannot follow. Call the layer, or leave it out of layers="
    )
