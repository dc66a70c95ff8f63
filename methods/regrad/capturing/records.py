"""What a capture holds, and what can be done with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from regrad.capturing.assigning import Snapshot, assign
from regrad.errors import near

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Gradients = dict[str, Tensor | None]


@dataclass(frozen=True, eq=False)
class CallRecord:
    """The gradients of one call of a layer, for each tensor that it returned and took.

    A gradient is None if the tensor needs none, or if none reached it. The tensors themselves are
    kept with `activations=True`.
    """

    grad_outputs: Gradients
    grad_inputs: Gradients
    outputs: dict[str, Tensor] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)

    @property
    def output(self) -> Tensor | None:
        """A copy of the first tensor that the call returned."""
        return next(iter(self.outputs.values()), None)

    @property
    def input(self) -> Tensor | None:
        """A copy of the call's first tensor argument, as it was before the call."""
        return next(iter(self.inputs.values()), None)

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
        self._snapshots: dict[str, Snapshot] = {}
        self._uncopied: dict[str, Tensor] = {}  # snapshots that `params` has no copy of yet

    def __getstate__(self) -> dict[str, Any]:
        return vars(Capture(self._calls, self.params))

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
        """A copy of each parameter's `.grad` as backward left it, to read or change."""
        self._params.update({name: grad.clone() for name, grad in self._uncopied.items()})
        self._uncopied.clear()
        return self._params

    def assign(self, model: nn.Module) -> None:
        """Write copies of `params` to the model's `.grad`: all of them or, after an error, none.

        A gradient that was unscaled or clipped since stays, and an edit of it is an error.
        """
        assign(model, self.params, self._snapshots)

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

    def _store(self, name: str, snapshot: Snapshot) -> None:
        self._snapshots[name] = snapshot
        self._uncopied.pop(name, None)  # the order is that of the latest stores
        self._uncopied[name] = snapshot.value
