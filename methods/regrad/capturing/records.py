"""What a capture holds, and what can be done with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from regrad.errors import near

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Gradients = dict[str, Tensor | None]


@dataclass(frozen=True, eq=False)
class CallRecord:
    """The gradients of one call of a layer, for each tensor that it returned and took.

    A gradient is None if the tensor needs none, or if none reached it.
    """

    grad_outputs: Gradients
    grad_inputs: Gradients

    @property
    def grad_output(self) -> Tensor | None:
        """dL/dy, for the first tensor that the call returned."""
        return next(iter(self.grad_outputs.values()), None)

    @property
    def grad_input(self) -> Tensor | None:
        """This call's own share of dL/dx, for its first tensor argument."""
        return next(iter(self.grad_inputs.values()), None)


class _Params(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        hint = near(str(name), self) or "No backward() in the block has written to .grad."
        raise KeyError(f"no gradient of a parameter {name!r} was captured. {hint}")


class Capture(Mapping[str, list[CallRecord]]):
    """Each layer's name, with a record for each of its calls in forward order."""

    def __init__(self, calls: dict[str, list[CallRecord]], params: dict[str, Tensor]) -> None:
        self._calls, self._params = calls, _Params(params)
        # While the block is open: each parameter, and its gradient after the last backward pass.
        self._uncopied: dict[str, tuple[Tensor, Tensor | None]] = {}

    def __getitem__(self, name: str) -> list[CallRecord]:
        if name not in self._calls:
            raise KeyError(f"no layer {name!r} was captured. {near(str(name), self._calls)}")
        return self._calls[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def __repr__(self) -> str:
        calls = sum(map(len, self._calls.values()))
        return f"<Capture of {len(self)} layer(s), {calls} call(s)>"

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of each parameter's `.grad`, to read or change."""
        self._copy_params()
        return self._params

    def assign(self, model: nn.Module) -> None:
        """Write copies of `params` to the model's `.grad`: all of them or, after an error, none."""
        named = dict(model.named_parameters(remove_duplicate=False))
        names: dict[Tensor, str] = {}
        for name, grad in self.params.items():
            if name not in named:
                raise ValueError(f"the model has no parameter {name!r}. {near(str(name), named)}")
            if (first := names.setdefault(named[name], name)) != name:
                raise ValueError(f"{first!r} and {name!r} are one parameter; keep one of them")
            _check_fit(name, grad, named[name])
        # Fused optimizers need a gradient to have its parameter's memory layout.
        copies = {
            parameter: grad.detach().clone()
            if (grad := self._params[name]).is_sparse
            else torch.empty_like(parameter).copy_(grad.detach())
            for parameter, name in names.items()
        }
        for parameter, copy in copies.items():
            parameter.grad = copy

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file, which `regrad.load_capture` reads."""
        from regrad.capturing.files import save

        save(self, path)

    def to_pandas(self) -> "DataFrame":
        """A row for each gradient, with its size and its share of zeros."""
        from regrad.capturing.summary import to_pandas

        return to_pandas(self)

    def plot(self) -> "Figure":
        """A matplotlib figure of gradient size and sparsity by layer."""
        from regrad.capturing.summary import plot

        return plot(self)

    def _copy_params(self) -> None:
        # Not sooner, because DistributedDataParallel averages at the very end of backward.
        for name, (parameter, last) in self._uncopied.items():
            grad = last if parameter.grad is None else parameter.grad
            if grad is not None:
                self._params[name] = grad.detach().clone()
        self._uncopied.clear()


def _check_fit(name: str, grad: object, parameter: Tensor) -> None:
    if not isinstance(grad, Tensor):
        raise TypeError(f"the gradient for {name!r} is a {type(grad).__name__}; expected a tensor")
    if not parameter.requires_grad:
        raise ValueError(f"{name!r} is frozen in this model; delete it from params to skip it")
    for what, found, expected in (
        ("shape", list(grad.shape), list(parameter.shape)),
        ("dtype", grad.dtype, parameter.dtype),
        ("device", grad.device, parameter.device),
    ):
        if found != expected:
            raise ValueError(f"the gradient for {name!r} has {what} {found}; expected {expected}")
