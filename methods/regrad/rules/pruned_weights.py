"""DWP (Wang et al. 2022): the backward pass sees the weights with their smallest ones dropped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from regrad.errors import Unsupported, near
from regrad.rules.base import WeightMasks, WeightRule, check_choice, check_share


@dataclass(frozen=True, eq=False)
class PrunedWeights(WeightRule):
    """Compute dL/dx, and with `passes="both"` the output too, from pruned weights.

    The share `ratio` of smallest weights is prunable, over all chosen layers ("global") or in each
    ("layer"). Or give `mask`, zero where a weight is prunable: a tensor, or a dict by layer name.
    At each call of a layer, each prunable weight is dropped with probability `p`.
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
            check_share("ratio", self.ratio, zero=True)
        else:
            for mask in self.mask.values() if isinstance(self.mask, Mapping) else [self.mask]:
                if not isinstance(mask, Tensor):
                    raise TypeError(f"a mask must be a tensor, not {type(mask).__name__}")
                if not ((mask == 0) | (mask == 1)).all():
                    raise ValueError("a mask must hold only 0 (prunable) and 1 (stays)")
        check_share("p", self.p, zero=True)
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

    def bind(self, layers: Mapping[str, nn.Module]) -> WeightMasks:
        prunable = self._prunable(layers)

        def stays(name: str, weight: Tensor) -> Tensor | None:
            dropped = prunable(name, weight)
            if dropped is None:
                return None
            if self.p < 1:
                dropped = dropped & (torch.rand(weight.shape, device=weight.device) < self.p)
            return ~dropped

        return stays

    def _prunable(self, layers: Mapping[str, nn.Module]) -> WeightMasks:
        if self.ratio is None:
            return _GivenMasks(self.mask, layers)
        ratio = self.ratio
        if self.scope == "layer":
            return lambda name, weight: smallest([weight], ratio)[0]
        return _GlobalRanking(layers, ratio)


def smallest(weights: Sequence[Tensor], ratio: float) -> list[Tensor]:
    """Masks of the share `ratio` of smallest magnitudes. Ties go to the earlier weight."""
    size = torch.cat([weight.detach().flatten().to(weights[0].device) for weight in weights])
    size = size.abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
    count = round(ratio * len(size))
    cut = size.kthvalue(max(count, 1)).values
    mask = size < cut
    mask[(size == cut).nonzero()[: count - int(mask.count_nonzero()), 0]] = True
    parts = mask.split([weight.numel() for weight in weights])
    return [part.view(w.shape).to(w.device) for part, w in zip(parts, weights, strict=True)]


class _GivenMasks:
    def __init__(self, mask: object, layers: Mapping[str, nn.Module]) -> None:
        self._masks = dict(mask) if isinstance(mask, Mapping) else dict.fromkeys(layers, mask)
        for name in self._masks:
            if name not in layers:
                raise ValueError(
                    f"mask names {name!r}, which is not a chosen layer. {near(str(name), layers)}"
                )
            self(name, _current_weight(layers[name]))

    def __call__(self, name: str, weight: Tensor) -> Tensor | None:
        mask = self._masks.get(name)
        if not isinstance(mask, Tensor):
            return None
        if mask.shape != weight.shape:
            raise ValueError(
                f"layer {name!r}: the mask has shape {tuple(mask.shape)} and the weight "
                f"{tuple(weight.shape)}. Give a mask of the weight's shape, or a dict by layer name"
            )
        return mask.to(weight.device) == 0


class _GlobalRanking:
    """Ranks all the layers' weights together, again whenever they have changed."""

    def __init__(self, layers: Mapping[str, nn.Module], ratio: float) -> None:
        for name, layer in layers.items():
            if "weight" in vars(layer):  # not a parameter: a hook sets it when the layer is called
                raise Unsupported(
                    f"layer {name!r}: a hook computes its weight, as in torch.nn.utils.prune, too "
                    "late to rank it with the other layers'. Use scope='layer'"
                )
        self._layers, self._ratio = layers, ratio
        self._versions: list[tuple[int, int]] = []
        self._masks: dict[str, Tensor] = {}
        self._ranked: dict[str, Tensor] = {}
        self._served: set[str] = set()

    def __call__(self, name: str, weight: Tensor) -> Tensor:
        # Version counters miss a write through `.data`, so values are compared too: this layer's
        # always, and all of them when a layer comes round again and so starts a new pass.
        parameters = (p for layer in self._layers.values() for p in layer.parameters())
        before, self._versions = self._versions, [(id(p), p._version) for p in parameters]
        if name in self._served or before != self._versions or not self._unchanged(name):
            self._served.clear()
            if not all(map(self._unchanged, self._layers)):
                self._rank()
        self._served.add(name)
        return self._masks[name]

    def _unchanged(self, name: str) -> bool:
        now, then = _current_weight(self._layers[name]), self._ranked.get(name)
        return then is not None and now.device == then.device and torch.equal(now, then)

    def _rank(self) -> None:
        weights = {name: _current_weight(layer) for name, layer in self._layers.items()}
        distinct = {id(weight): weight for weight in weights.values()}  # tied weights count once
        masks = dict(zip(distinct, smallest(list(distinct.values()), self._ratio), strict=True))
        self._masks = {name: masks[id(weight)] for name, weight in weights.items()}
        self._ranked = {name: weight.detach().clone() for name, weight in weights.items()}


def _current_weight(layer: nn.Module) -> Tensor:
    """The layer's weight, read without advancing a parametrisation such as spectral norm."""
    if not parametrize.is_parametrized(layer, "weight"):
        return layer.weight  # type: ignore[return-value]
    chain = layer.get_submodule("parametrizations.weight")
    modes = {module: module.training for module in chain.modules()}
    try:
        with torch.no_grad():
            return chain.eval()()
    finally:
        for module, training in modes.items():
            module.training = training
