"""DWP (Wang et al. 2022): the backward pass sees the weights with their smallest ones dropped."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from regrad._torch.dispatch import uncached
from regrad.core.layers import label
from regrad.rules.base import WeightRule, check_choice, check_fraction, check_mask_names
from regrad.rules.weight_ranking import GlobalRanking, current_weight, refuse_sharded, smallest


@dataclass(frozen=True, eq=False)
class PrunedWeights(WeightRule):
    """Compute dL/dx from pruned weights. The stored weights never change.

    Args:
        ratio: The fraction of smallest weights that is prunable, in [0, 1]. The ranking follows
            the weights as they change.
        p: The probability that a prunable weight is dropped, anew at each call of the layer.
        scope: Rank over all chosen layers ("global") or within each ("layer").
        passes: With "backward", the output and this layer's formula for dL/dW are dense. With
            "both", the layer computes with the pruned weight, under `no_grad` too, and dL/dW is
            zero where a weight was dropped.
        mask: In place of `ratio`, 0 where a weight is prunable and 1 elsewhere. It is a tensor of
            the weight's shape, or a dict by layer name; layers that it leaves out stay dense.

    Raises:
        ValueError: Both or neither of `ratio` and `mask` are given, or a setting is invalid.
        TypeError: A setting has the wrong type.
        Unsupported: A global ranking cannot read every weight, because a layer is still lazy, a
            hook computes one (`torch.nn.utils.prune`) or FSDP2 shards one. Use `scope="layer"`.

    Examples:
        >>> layer, x = nn.Linear(4, 1), torch.ones(1, 4, requires_grad=True)
        >>> layer.weight = nn.Parameter(torch.tensor([[1.0, -4.0, 2.0, 3.0]]))
        >>> with regrad.apply(layer, regrad.PrunedWeights(0.5)):
        ...     layer(x).backward()
        >>> x.grad
        tensor([[ 0., -4.,  0.,  3.]])
    """

    ratio: float | None = None
    p: float = 1.0
    scope: Literal["global", "layer"] = "global"
    passes: Literal["backward", "both"] = "backward"
    mask: Tensor | Mapping[str, Tensor] | None = None

    def __post_init__(self) -> None:
        if (self.ratio is None) == (self.mask is None):
            raise ValueError("PrunedWeights takes either ratio or mask")
        if self.ratio is not None:
            check_fraction("ratio", self.ratio, zero=True)
        else:
            for mask in self.mask.values() if isinstance(self.mask, Mapping) else [self.mask]:
                if not isinstance(mask, Tensor):
                    raise TypeError(f"a mask must be a tensor, not {type(mask).__name__}")
                if not ((mask == 0) | (mask == 1)).all():
                    raise ValueError("a mask must hold only 0 (prunable) and 1 (stays)")
        check_fraction("p", self.p, zero=True)
        check_choice("scope", self.scope, ("global", "layer"))
        check_choice("passes", self.passes, ("backward", "both"))

    def __eq__(self, other: object) -> bool:
        # Masks compare by identity, since tensors have no single truth value.
        return isinstance(other, PrunedWeights) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[object, ...]:
        return self.ratio, self.p, self.scope, self.passes, id(self.mask)

    def __repr__(self) -> str:
        what = "mask=..." if self.ratio is None else f"ratio={self.ratio}, scope={self.scope!r}"
        return f"PrunedWeights({what}, p={self.p}, passes={self.passes!r})"

    @property
    def changes_forward(self) -> bool:
        return self.passes == "both"

    def check_names(self, names: Collection[str]) -> None:
        check_mask_names(self.mask, names)

    def snapshot(self, name: str) -> Self:
        if self.mask is None or isinstance(self.mask, _Snapshot):
            return self
        mask, twin = self._given(name), copy(self)
        with uncached():
            vars(twin)["mask"] = _Snapshot({} if mask is None else {name: mask.clone()})
        return twin

    def bind(self, layers: Mapping[str, nn.Module]) -> "BoundMasks":
        if self.ratio is not None:
            ranking = GlobalRanking(layers, self.ratio) if self.scope == "global" else None
            return BoundMasks(self, ranking)
        self.check_names(layers)
        for name, layer in layers.items():
            if self._given(name) is not None and not is_lazy(weight := current_weight(layer)):
                self._checked(name, weight)
        return BoundMasks(self, None)

    def _given(self, name: str) -> Tensor | None:
        return self.mask.get(name) if isinstance(self.mask, Mapping) else self.mask

    def _checked(self, name: str, weight: Tensor) -> Tensor | None:
        mask = self._given(name)
        if mask is not None and mask.shape != weight.shape:
            raise ValueError(
                f"layer {label(name)!r}: the mask has shape {tuple(mask.shape)} and the weight "
                f"{tuple(weight.shape)}. Give a mask of the weight's shape, or a dict by layer name"
            )
        return mask


class _Snapshot(dict[str, Tensor]):
    """Masks that nobody else can write to."""


@dataclass(frozen=True)
class BoundMasks:
    """Called with a layer's name and weight, it gives the weights that stay in that call."""

    rule: PrunedWeights
    ranking: GlobalRanking | None

    def snapshot(self, name: str) -> Self:
        rule = self.rule.snapshot(name)
        return self if rule is self.rule else replace(self, rule=rule)

    def __call__(self, name: str, weight: Tensor) -> Tensor | None:
        refuse_sharded(name, weight)
        with uncached():  # a ranking is made once, and not again in a recomputation
            dropped = self._prunable(name, weight)
        if dropped is None:
            return None
        if self.rule.p < 1:
            dropped = dropped & (torch.rand(weight.shape, device=weight.device) < self.rule.p)
        return ~dropped

    def _prunable(self, name: str, weight: Tensor) -> Tensor | None:
        if self.ranking is not None:
            # Without gradients a backward mask goes unused, so that pass may initialise layers.
            used = torch.is_grad_enabled() or self.rule.changes_forward
            if not used and self.ranking.waits_for_lazy_layer():
                return torch.zeros_like(weight, dtype=torch.bool)
            return self.ranking.prunable(name)
        if self.rule.ratio is not None:
            return smallest([weight], self.rule.ratio)[0]
        mask = self.rule._checked(name, weight)
        return None if mask is None else mask.to(weight.device) == 0
