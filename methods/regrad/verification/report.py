"""What `verify` found."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from regrad.core.layers import label
from regrad.core.table import table

# A gradient counts as far from dense below this cosine, or beyond this relative distance.
_NEAR_COSINE, _NEAR_DISTANCE = 0.9, 0.5


class Finding(NamedTuple):
    """Whether the method computes the rule on one layer: some fields of its LayerCheck."""

    method: str
    error: float
    problem: str
    torch_error: float = 0.0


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
    # Not 0 where torch's own op misses float64 by so much, and the layer passed beside it.
    torch_error: float = 0.0

    @property
    def far_from_dense(self) -> bool:
        return _is_far(self.cosine, self.relative_error)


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

    @property
    def far_from_dense(self) -> bool:
        """Of any layer, or of the whole model. `ok` says only that the method computes the rule."""
        return _is_far(self.cosine) or any(layer.far_from_dense for layer in self.layers)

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
        return "\n".join([table(header, rows), *self._summary()])

    def _summary(self) -> Iterator[str]:
        if not self.ok:
            yield f"WRONG: {self.reason}"
            return
        yield f"ok, largest error {self.max_error:.1e}: the method computes the rule"
        if self.far_from_dense:
            count = sum(layer.far_from_dense for layer in self.layers)
            whole = "" if self.cosine is None else f"; the model's cosine is {self.cosine:.3g}"
            where = f"{count} of {len(self.layers)} layers{whole}"
            yield f"The rule's gradient is far from dense ({where})"


def _is_far(cosine: float | None, distance: float | None = None) -> bool:
    return (cosine is not None and cosine < _NEAR_COSINE) or (distance or 0) > _NEAR_DISTANCE


def _verdict(layer: LayerCheck) -> str:
    far = ", but far from dense" if layer.far_from_dense else ""
    own = f"; torch's own op is off by {layer.torch_error:.1e}" if layer.torch_error else ""
    return layer.problem or f"ok{far}{own}"


def _row(layer: LayerCheck) -> tuple[str, ...]:
    added, batch = layer.added_variance, layer.batch_variance
    ratio = added / batch if added is not None and batch else None
    figures = [
        "-" if x is None else f"{x:.3g}" for x in (layer.cosine, layer.relative_error, ratio)
    ]
    return label(layer.name), layer.method, f"{layer.error:.1e}", *figures, _verdict(layer)
