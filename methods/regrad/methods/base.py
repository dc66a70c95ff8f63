"""The interface that every method implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regrad._torch.dispatch import uncached
from regrad.core.layers import is_linear
from regrad.core.ops import Op
from regrad.errors import Unsupported
from regrad.methods.gradient_hooks import Change, hook_by_function
from regrad.rules.base import GradientRule, Pick, Rule, Selection, WeightRule

# Receives what a method selected, so that `verify` can replay it.
Observer = Callable[[Selection], None]

OWN_CODE = "it is not a stock Linear layer or convolution, so only hooks can change its dL/dy"


@dataclass(frozen=True)
class Job:
    """What is asked on one layer: all that a method needs to accept or refuse it."""

    layer: nn.Module
    stock: bool  # the output is torch's own linear map, with no code of the user's around it
    gradient_rule: GradientRule | None
    weight_rule: WeightRule | None
    dtype: torch.dtype
    device: torch.device
    grad_shape: torch.Size | None  # of dL/dy, roughly; None before the first call
    around: tuple[
        Rule, ...
    ] = ()  # rules that act outside the linear map, through `Method.hook_gradient`

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.gradient_rule, self.weight_rule, *self.around) if rule]

    @property
    def is_linear(self) -> bool:
        return is_linear(self.layer)

    @property
    def sparse_rows(self) -> bool:
        return bool(self.gradient_rule and self.gradient_rule.gives_sparse_rows)


@dataclass(frozen=True)
class Call:
    """One call of a layer's linear map."""

    name: str
    op: Op
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    rule: GradientRule | None
    weight_mask: Tensor | None  # the weights that dL/dx sees
    observer: Observer | None
    by_name: bool  # the user named the method, so no other may stand in for it

    def select(self, grad: Tensor) -> Selection:
        """What the rule keeps of this dL/dy; without a rule, all of it."""
        if self.rule is None:
            everything = Pick(grad.new_ones([1] * grad.dim(), dtype=torch.bool))
            return Selection(everything, everything)
        return select(self.rule, grad, self.observer)

    @property
    def exact_bias(self) -> bool:
        """Whether dL/db follows from the whole dL/dy; otherwise from what is kept for dL/dW."""
        return self.rule is None or self.rule.exact_bias_grad

    def on(self, x: Tensor, weight: Tensor) -> "Call":
        """As a backward pass sees it: with these two tensors and no other."""
        return Call(
            self.name, self.op, x, weight, None, self.rule, None, self.observer, self.by_name
        )


class Method(ABC):
    """One way to make autograd compute a rule."""

    gives_sparse_rows = False

    def why_not(self, job: Job) -> str | None:
        """What callers ask: the limits that no method has to remember, then its own `refusal`."""
        if job.sparse_rows and not self.gives_sparse_rows:
            return "it gives a dense dL/dW, and row_sparse asks for a sparse one"
        return self.refusal(job)

    @abstractmethod
    def refusal(self, job: Job) -> str | None:
        """Why this method cannot do the job, or None if it can."""

    @abstractmethod
    def run(self, call: Call) -> Tensor:
        """The op's stock output, with the changed backward pass behind it."""

    def can_be_traced(self, x: Tensor) -> bool:
        """Whether `torch.compile` can put both passes of a call on this input in its graph."""
        return False

    def hook_gradient(self, tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
        """An alias whose gradient goes through `change`. Nothing may modify the alias in place."""
        return hook_by_function(tensor, change, kept)


def masked(weight: Tensor, mask: Tensor | None) -> Tensor:
    """The weight with zeros where the mask is false, in the weight's own memory layout."""
    if mask is None:
        return weight
    with uncached():
        return weight.clone().masked_fill_(~mask, 0)


def blank(like: Tensor, shape: torch.Size) -> Tensor:
    """Takes no memory, and stands in for a tensor of which only the shape is read."""
    return like.new_zeros(()).expand(shape)


def select(rule: GradientRule, grad: Tensor, observer: Observer | None) -> Selection:
    selection = rule.select(grad)
    if observer:
        observer(selection)
    return selection


def refuse_second_order(name: str, method: str) -> None:
    """Call in a backward pass that autograd cannot differentiate again."""
    if torch.is_grad_enabled():
        raise Unsupported(
            f"layer {name!r}: {method} cannot be differentiated again, as create_graph=True asks. "
            "Use method='function'"
        )
