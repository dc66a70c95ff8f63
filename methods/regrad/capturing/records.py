"""What a capture holds, and what can be done with it."""

from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from regrad.capturing import files
from regrad.capturing.assigning import Snapshot, assign
from regrad.capturing.call_record import CallRecord, Calls
from regrad.errors import near

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class _Params(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        hint = near(str(name), self) or "No backward() in the block has written to .grad."
        raise KeyError(f"no gradient of a parameter {name!r} was captured. {hint}")


class Capture(Mapping[str, list[CallRecord]]):
    """Each layer's name, with a record for each of its calls in forward order."""

    def __init__(self, calls: Calls, params: dict[str, Tensor]) -> None:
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
        files.save(self._calls, self.params, path)

    def to_pandas(self) -> "DataFrame":
        """A row for each gradient, with its size and its fraction of zeros."""
        from regrad.capturing import summary  # imports pandas

        return summary.to_pandas(self._calls, self.params)

    def plot(self) -> "Figure":
        """A matplotlib figure of gradient size and sparsity by layer."""
        from regrad.capturing import summary

        return summary.plot(self._calls, self.params)

    def _store(self, name: str, snapshot: Snapshot) -> None:
        self._snapshots[name] = snapshot
        self._uncopied.pop(name, None)  # the order is that of the latest stores
        self._uncopied[name] = snapshot.value


def load_capture(path: str | PathLike[str]) -> Capture:
    """Read a file that `Capture.save` wrote. Its tensors come back on the CPU."""
    return Capture(*files.load(path))
