"""One use of a borrowed weight, as a module that rules run on and `verify` can call again."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrad._torch.pytree import tree_leaves, tree_map, tree_map_only
from regrad.core.layers import LINEAR_LAYERS, KnownMap, label
from regrad.core.linear_map import Caught, linear_arguments
from regrad.core.ops import SETTINGS
from regrad.errors import Unsupported
from regrad.runtime.borrowing.borrowed import Borrowed, settled
from regrad.runtime.borrowing.loans import BorrowedOp, Loan, Parameters

_KINDS = dict(zip(SETTINGS, LINEAR_LAYERS, strict=True))
_PRODUCTS = ("matmul", "__matmul__", "mm")


class LinearUse(KnownMap):
    """`F.linear` or a convolution. It is of the stock layer's type too, for methods to look at."""

    def __init__(self, given: dict[str, Any], function: Any, transposed: bool) -> None:
        nn.Module.__init__(self)
        self._given = _Atom(given)
        self._function, self._transposed = function, transposed
        weight, bias = given["weight"], given["bias"]
        self._parameters |= {"bias": None, **(bias.roots if isinstance(bias, Loan) else {})}
        self._parameters |= weight.roots
        self.derived = transposed or weight.remake is not None
        shape = weight.value.shape
        if function is F.linear:
            self.out_features, self.in_features = reversed(shape) if transposed else shape
        else:
            vars(self).update({name: given[name] for name in SETTINGS[function]})
            self.kernel_size, self.transposed = tuple(shape[2:]), "output_padding" in given
            self.in_channels = shape[0] if self.transposed else shape[1] * given["groups"]
            self.out_channels = shape[1] * given["groups"] if self.transposed else shape[0]

    def with_bias(self, bias: Loan | Tensor) -> "LinearUse":
        return type(self)(self._given.value | {"bias": bias}, self._function, self._transposed)

    def with_bias_as_given(self) -> "LinearUse":
        """For rules that leave the bias alone: one that the parent has edited stays as it is."""
        bias = self._given.value["bias"]
        return self.with_bias(bias.value) if isinstance(bias, Loan) and bias.modified else self

    @property
    def lacks_bias(self) -> bool:
        return self._given.value["bias"] is None

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_map(x, self.weight, self.bias).run()  # type: ignore[arg-type]

    def linear_map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Caught:
        given, parameters = self._given.value, {"weight": weight, "bias": bias}
        weight = given["weight"].made_of(parameters)
        if not isinstance(given["bias"], Loan):
            bias = given["bias"]
        elif bias is not None:
            bias = given["bias"].made_of(parameters)
        if x.dtype == torch.float64:  # verify's reference, whatever the parent casts to
            weight, bias = tree_map_only(Tensor, Tensor.double, (weight, bias))
        settings = {name: given[name] for name in SETTINGS[self._function]}
        return Caught(self._function, x, weight.T if self._transposed else weight, bias, settings)

    def arrange(self, mask: Tensor) -> Tensor:
        loan = self._given.value["weight"]
        if not loan.rearranged:
            raise Unsupported(
                f"layer {label(loan.lender.name)!r}: its parent computes another weight from the "
                "layer's, which a mask cannot follow. Call the layer, or leave it out of layers="
            )
        mask = loan.made_of({"weight": mask}).bool()
        return mask.T if self._transposed else mask


class OtherUse(nn.Module):
    """Any other op on the parameters. It is called with the op's other tensors."""

    def __init__(self, op: BorrowedOp) -> None:
        super().__init__()
        self._op = _Atom(op)
        self._parameters |= op.roots

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(filter(_is_input, tree_leaves(self._op.value.arguments)))

    def forward(self, *inputs: Tensor) -> Any:
        op, given = self._op.value, iter(inputs)
        arguments = tree_map(lambda x: next(given) if _is_input(x) else x, op.arguments)
        parameters: Parameters = {name: getattr(self, name) for name in self._parameters}
        return BorrowedOp(op.function, arguments, op.name).run(parameters)


def linear_use(op: BorrowedOp) -> tuple[LinearUse, Tensor] | None:
    """The op as a linear map of the layer's weight, and its input, if it is one."""
    (args, kwargs), function, transposed = op.arguments, op.function, False
    if function in SETTINGS:
        given = linear_arguments(function, args, kwargs)
    elif kwargs:
        return None
    elif op.name in _PRODUCTS or (op.name == "addmm" and _value(args[0]).dim() == 1):
        *bias, x, weight = args
        function, transposed = F.linear, True
        given = {"input": x, "weight": weight, "bias": bias[0] if bias else None}
    else:
        return None
    x, weight, bias = given.pop("input"), given["weight"], given["bias"]
    if not (isinstance(x, Tensor) and isinstance(weight, Loan) and set(weight.roots) == {"weight"}):
        return None
    if function is F.linear and weight.value.dim() != 2:
        return None
    if isinstance(bias, Loan) and "weight" in bias.roots:
        return None
    if isinstance(bias, Borrowed):  # another layer's
        given["bias"] = settled(bias)
    return _use_class(_KINDS[function])(given, function, transposed), x


def column_use(op: BorrowedOp) -> tuple[LinearUse, Tensor] | None:
    """`W @ x` as a linear map of the columns of x, which is given transposed."""
    args, kwargs = op.arguments
    if kwargs or op.name not in _PRODUCTS or not isinstance(x := args[1], Tensor) or x.dim() < 2:
        return None
    return linear_use(BorrowedOp(F.linear, ((x.mT, args[0]), {}), "linear"))


@cache
def _use_class(kind: type[nn.Module]) -> type[LinearUse]:
    return type(kind.__name__, (LinearUse, kind), {"extra_repr": lambda _: ""})


def _value(argument: Loan | Tensor) -> Tensor:
    return argument.value if isinstance(argument, Loan) else argument


def _is_input(argument: object) -> bool:
    return isinstance(argument, Tensor) and not isinstance(argument, Borrowed)


class _Atom:
    """A copy of a use gets its own parameters, and shares the rest."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> "_Atom":
        return self
