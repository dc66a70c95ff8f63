"""What `verify` found."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from regrad.layers import label
from regrad.table import table


class Finding(NamedTuple):
    """Whether the method computes the rule on one layer: the first fields of its LayerCheck."""

    method: str
    error: float
    problem: str


@dataclass(frozen=True)
class LayerCheck:
    """One layer, over all of its calls."""

    name: str
    method: str
    error: float  # the largest relative L2 error of any gradient, against the rule's reference
    problem: str  # empty if the layer passed
    # The rest compares dL/dW, with the rule on every chosen layer, to the dense gradient.
    cosine: float | None
    relative_error: float | None
    added_variance: float | None  # the squared distance between the two
    batch_variance: float | None  # of the dense gradient between batches, estimated from this one


@dataclass(frozen=True, repr=False)
class Report:
    layers: list[LayerCheck]
    bypassed: list[str]  # chosen, but never called by the model, so neither changed nor checked
    cosine: float | None = None  # to the dense gradient, over all of the model's parameters

    @property
    def ok(self) -> bool:
        return not self.reason

    def __bool__(self) -> bool:
        return self.ok

    @property
    def reason(self) -> str:
        """The first problem, or an empty string."""
        if not self.layers:
            return "no gradient passed through any of the chosen layers"
        failed = (layer for layer in self.layers if layer.problem)
        return next((f"layer {label(x.name)!r}: {x.problem}" for x in failed), "")

    @property
    def max_error(self) -> float:
        return max((layer.error for layer in self.layers), default=math.inf)

    def __repr__(self) -> str:
        header = (
            "layer",
            "method",
            "error",
            "cosine",
            "distance",
            "added/batch variance",
            "verdict",
        )
        rows = [_row(layer) for layer in self.layers]
        rows += [(label(name), *"-----", "never called, so not checked") for name in self.bypassed]
        verdict = f"ok, largest error {self.max_error:.1e}" if self.ok else f"WRONG: {self.reason}"
        return f"{table(header, rows)}\n{verdict}"


def _row(layer: LayerCheck) -> tuple[str, ...]:
    added, batch = layer.added_variance, layer.batch_variance
    ratio = added / batch if added is not None and batch else None
    figures = [
        "-" if x is None else f"{x:.3g}" for x in (layer.cosine, layer.relative_error, ratio)
    ]
    return label(layer.name), layer.method, f"{layer.error:.1e}", *figures, layer.problem or "ok"
