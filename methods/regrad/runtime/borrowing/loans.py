"""What a parent has made of a layer's parameters, and how to make it again of others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from regrad._torch.pytree import tree_leaves, tree_map_only
from regrad.core.tensors import version

# The tensors that stand in for the layer's "weight" and "bias".
Parameters = dict[str, Any]


class Owner(Protocol):
    """The layer that has lent a parameter."""

    host: nn.Module

    @property
    def name(self) -> str: ...

    def meet(self, op: "BorrowedOp", data: bool) -> Any:
        """The op's result under the layer's rules, or NotImplemented if it is no use of them."""

    def lost_track(self, op: "BorrowedOp", result: Any) -> None:
        """The op has made an ordinary tensor of the stored parameters."""


@dataclass(frozen=True)
class Loan:
    lender: Owner
    value: Tensor  # as it is without a rule
    roots: Parameters  # the parameters that it is made of
    versions: tuple[int | None, ...]  # theirs, when they were lent
    in_pass: Callable[[], object]  # None once the pass that borrowed them has ended
    in_function: bool  # whether that was inside an autograd Function, such as a checkpoint
    remake: Callable[[Parameters], Tensor] | None = None  # None for a parameter itself
    rearranged: bool = True  # no more than that, so that a mask can follow
    made_at: int | None = None  # the value's version

    @property
    def modified(self) -> bool:
        return self.remake is not None and version(self.value) != self.made_at

    @property
    def expired(self) -> bool:
        """What outlives its pass, or a write to the parameter, is an ordinary tensor."""
        if self.remake is None:
            return False
        return self.in_pass() is None or self.versions != versions_of(self.roots)

    def made_of(self, parameters: Parameters) -> Tensor:
        if all(parameters[name] is root for name, root in self.roots.items()):
            return self.value
        return self.remake(parameters) if self.remake else parameters[next(iter(self.roots))]


@dataclass(frozen=True)
class BorrowedOp:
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

    @property
    def is_product(self) -> bool:
        return self.name in _PRODUCTS or self.name.startswith("conv")

    def run(self, parameters: Parameters) -> Any:
        args, kwargs = tree_map_only(Loan, lambda loan: loan.made_of(parameters), self.arguments)
        return self.function(*args, **kwargs)


_PRODUCTS = {
    *("linear", "bilinear", "einsum", "tensordot", "matmul", "__matmul__", "__rmatmul__"),
    *("mm", "bmm", "mv", "addmm", "baddbmm", "addmv"),
}


def versions_of(roots: Parameters) -> tuple[int | None, ...]:
    return tuple(map(version, roots.values()))
