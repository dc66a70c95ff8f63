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
    """A mapping from each layer's name to a list of `CallRecord`s, in the order of its calls.

    `capture` and `load_capture` make it. A layer that was not captured raises a `KeyError`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 1))
        >>> with regrad.capture(model) as c:
        ...     model(torch.tensor([[0.5, 9.0]])).backward()
        >>> c.params["0.weight"] = c.params["0.weight"].clamp(max=1)
        >>> c.assign(model)
        >>> model[0].weight.grad
        tensor([[0.5000, 1.0000]])
    """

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
        """A copy of `.grad`, as backward left it, for each parameter of the chosen layers.

        You may change, replace or delete its entries. A later step, `zero_grad` or clipping does
        not change it, nor does a step inside backward. A tied weight has one entry.
        """
        self._params.update({name: grad.clone() for name, grad in self._uncopied.items()})
        self._uncopied.clear()
        return self._params

    def assign(self, model: nn.Module) -> None:
        """Write copies of `params` to the model's `.grad`: all of them or, after an error, none.

        A `.grad` that was unscaled or clipped since the backward pass stays as it is.

        Args:
            model: The captured model, or another with the same parameters.

        Raises:
            ValueError: A name, shape, dtype or device does not fit, or a parameter is frozen. Or
                writing would undo a change: an edited entry's `.grad` was unscaled or clipped,
                or a `.grad` was changed in place in another way.
            TypeError: An entry of `params` is not a tensor.
        """
        assign(model, self.params, self._snapshots)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file for `load_capture`. Sparse gradients are stored dense.

        Args:
            path: The file, which appears whole or not at all.

        Raises:
            OSError: The file cannot be written.
            TypeError: An entry of `params` is not a tensor.
        """
        files.save(self._calls, self.params, path)

    def to_pandas(self) -> "DataFrame":
        """Summarise the gradients.

        Returns:
            A row for each gradient, with the columns `layer`, `call`, `gradient`, `tensor`,
            `shape`, `dtype`, `norm`, `rms`, `max_abs` and `sparsity`, the fraction of zeros.
        """
        from regrad.capturing import summary  # imports pandas

        return summary.to_pandas(self._calls, self.params)

    def plot(self) -> "Figure":
        """Plot `rms` and `sparsity`.

        Returns:
            A matplotlib figure with a row for each layer.

        Raises:
            ValueError: The capture holds no gradient, or has more than 1,000 layers.
        """
        from regrad.capturing import summary

        return summary.plot(self._calls, self.params)

    def _store(self, name: str, snapshot: Snapshot) -> None:
        self._snapshots[name] = snapshot
        self._uncopied.pop(name, None)  # the order is that of the latest stores
        self._uncopied[name] = snapshot.value


def load_capture(path: str | PathLike[str]) -> Capture:
    """Read a file that `Capture.save` wrote. Nothing is unpickled.

    Args:
        path: The file.

    Returns:
        The capture, with its tensors on the CPU.

    Raises:
        ValueError: The file is cut short, of another kind or of a newer format version.

    Examples:
        >>> layer = nn.Linear(2, 1)
        >>> with regrad.capture(layer) as c:
        ...     layer(torch.tensor([[5.0, 7.0]])).backward()
        >>> c.save("step.safetensors")
        >>> regrad.load_capture("step.safetensors").params["weight"]
        tensor([[5., 7.]])
    """
    return Capture(*files.load(path))
