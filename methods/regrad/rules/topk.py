"""meProp (Sun et al. 2017): keep the largest entries of dL/dy."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor, nn

from regrad.core.layers import is_linear
from regrad.rules.base import GradientRule, Pick, Selection, check_choice, check_fraction


@dataclass(frozen=True)
class TopK(GradientRule):
    """Zero all of dL/dy but its k largest magnitudes. dL/dx, dL/dW and dL/db follow from the rest.

    Ties go to the lower logical index in any memory layout. NaN and inf rank highest, so a
    `GradScaler` still sees an overflow.

    Args:
        keep: The fraction to keep, in (0, 1]. Of n candidates, k = max(1, round(keep·n)).
        k: The number to keep, in place of `keep`.
        scope: What competes: one example's output ("example"), each example's channel on its own
            ("map"), or whole channels for the whole batch, by the sum of magnitudes ("channel").
            On a Linear layer "map" keeps everything, with a warning.
        dense_bias: Leave dL/db exact.
        row_sparse: Make `weight.grad` a sparse tensor of the rows that some example has kept; the
            others are neither computed nor stored. It needs a stock Linear layer with no other
            rule or parametrisation, the method `function`, and `SparseAdam`, `Adagrad` or `SGD`
            without weight decay. DistributedDataParallel raises on sparse gradients.

    Raises:
        ValueError: Both or neither of `keep` and `k` are given, or a setting is out of range.
        TypeError: A setting has the wrong type.

    Examples:
        >>> layer = nn.Linear(2, 4)
        >>> with regrad.apply(layer, regrad.TopK(k=2)):
        ...     layer(torch.ones(1, 2)).backward(torch.tensor([[1.0, -4.0, 2.0, 3.0]]))
        >>> layer.bias.grad
        tensor([ 0., -4.,  0.,  3.])
    """

    keep: float | None = None
    k: int | None = None
    scope: Literal["example", "map", "channel"] = "example"
    dense_bias: bool = False
    row_sparse: bool = False

    def __post_init__(self) -> None:
        if (self.keep is None) == (self.k is None):
            raise ValueError("TopK takes either keep (a fraction) or k (a count)")
        if self.keep is not None:
            check_fraction("keep", self.keep, zero=False)
        elif isinstance(self.k, bool) or not isinstance(self.k, Integral):
            raise TypeError(f"k must be a whole number, not {self.k!r}; for a fraction, use keep")
        elif self.k < 1:
            raise ValueError(f"k must be at least 1, not {self.k}")
        check_choice("scope", self.scope, ("example", "map", "channel"))
        for name in ("dense_bias", "row_sparse"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")

    def caveat(self, layer: nn.Module) -> str | None:
        if self.scope == "map" and is_linear(layer):
            return "scope='map' keeps everything on a Linear layer, whose maps are single entries"
        return None

    def candidates(self, shape: torch.Size) -> int:
        """How many entries, or channels, compete with each other in a dL/dy of this shape."""
        return {"example": shape[1:], "map": shape[2:], "channel": shape[1:2]}[self.scope].numel()

    def count(self, candidates: int) -> int:
        """How many of them are kept."""
        wanted = self.k if self.keep is None else max(1, round(self.keep * candidates))
        return min(int(wanted or 0), candidates)

    def fraction_kept(self, shape: torch.Size | None) -> float:
        if shape is None or not shape.numel():
            return self.keep or 0.0
        return self.count(self.candidates(shape)) / self.candidates(shape)

    def select(self, grad: Tensor) -> Selection:
        size = self.sizes(grad)
        n = self.candidates(grad.shape)
        pick = Pick(largest(size.reshape(-1, n), self.count(n)).view(size.shape))
        return Selection(pick, pick)

    @property
    def exact_bias_grad(self) -> bool:
        return self.dense_bias

    @property
    def gives_sparse_rows(self) -> bool:
        return self.row_sparse

    def sizes(self, grad: Tensor) -> Tensor:
        """What the candidates compete by. NaN ranks highest."""
        if self.scope == "channel":
            # float64 makes equal channels tie in any layout; slices keep the copy in the cache.
            slices = grad.detach().split(max(1, 2**17 // grad.shape[1:].numel()))
            total, wide = (torch.zeros_like(slices[0], dtype=torch.float64) for _ in range(2))
            for part in slices:
                total[: len(part)].add_(wide[: len(part)].copy_(part).abs_())
            size = total.sum([0, *range(2, grad.dim())], keepdim=True)
        else:
            size = grad.detach().abs()
        return size.nan_to_num_(nan=math.inf, posinf=math.inf)


def largest(size: Tensor, k: int) -> Tensor:
    """A mask of each row's k largest entries. Ties go to the lower index."""
    cut = size.topk(k, sorted=False).values.amin(-1, keepdim=True)
    above, tied = size > cut, size == cut
    places_left = k - above.sum(-1, keepdim=True)
    return above | (tied & (tied.cumsum(-1) <= places_left))
