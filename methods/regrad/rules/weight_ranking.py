"""Which weights are the smallest, in one layer or over many."""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from regrad._torch.stack import outermost_module_call
from regrad.core.layers import label, own_parameter
from regrad.core.sharding import is_sharded
from regrad.errors import Unsupported


def smallest(weights: Sequence[Tensor], ratio: float) -> list[Tensor]:
    """Masks of the fraction `ratio` of smallest magnitudes. Ties go to the earlier weight."""
    size = torch.cat([weight.detach().flatten().to(weights[0].device) for weight in weights])
    size = size.abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
    count = round(ratio * len(size))
    cut = size.kthvalue(max(count, 1)).values
    mask = size < cut
    mask[(size == cut).nonzero()[: count - int(mask.count_nonzero()), 0]] = True
    parts = mask.split([weight.numel() for weight in weights])
    return [part.view(w.shape).to(w.device) for part, w in zip(parts, weights, strict=True)]


class GlobalRanking:
    """Ranks all the layers' weights together, again whenever they have changed.

    A call compares its own layer's weight. The others' are looked at once in a call of the model,
    which keeps a pass linear in the layers. Under any other method than `forward`, that is once for
    each module that it calls, since such a method may step an optimizer in between.
    """

    def __init__(self, layers: Mapping[str, nn.Module], ratio: float) -> None:
        self._layers, self._ratio = layers, ratio
        self._model_call: object = None
        self._parameters: list[Tensor] = []
        self._versions: list[int] = []
        self._masks: dict[str, Tensor] = {}
        self._ranked: dict[str, Tensor] = {}
        self._served: set[str] = set()
        self._lazy = [name for name, layer in layers.items() if is_lazy(_rankable(name, layer))]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unranked, (self._layers, self._ratio)

    def waits_for_lazy_layer(self) -> bool:
        while self._lazy and not is_lazy(current_weight(self._layers[self._lazy[-1]])):
            self._lazy.pop()
        return bool(self._lazy)

    def prunable(self, name: str) -> Tensor:
        model_call, layer = outermost_module_call(), self._layers[name]
        if model_call is None or model_call is not self._model_call:
            # Version counters miss a write through `.data`, so a layer that comes round again
            # has all values compared.
            doubt = name in self._served or self._versions != self._current_versions()
            doubt = doubt or not self._unchanged(name)
        else:  # a spectral norm changes a little in each call, which is no reason to rank again
            doubt = not parametrize.is_parametrized(layer, "weight") and not self._unchanged(name)
        if doubt or name not in self._masks:
            self._update()
        self._model_call = model_call
        self._served.add(name)
        return self._masks[name]

    def _current_versions(self) -> list[int]:
        return list(map(attrgetter("_version"), self._parameters))

    def _unchanged(self, name: str) -> bool:
        now, then = _rankable(name, self._layers[name]), self._ranked.get(name)
        refuse_sharded(name, now)
        return then is not None and now.device == then.device and torch.equal(now, then)

    def _update(self) -> None:
        if self.waits_for_lazy_layer():
            raise Unsupported(
                f"layer {label(self._lazy[-1])!r} is lazy, and has no weight yet for "
                "PrunedWeights to rank with the other layers'. Run the model once before "
                "regrad.apply, or use scope='layer'"
            )
        if not all(map(self._unchanged, self._layers)):
            self._rank()
        self._served.clear()
        parameters = (p for layer in self._layers.values() for p in layer.parameters())
        self._parameters = [p for p in parameters if not p.is_inference()]  # those have no version
        self._versions = self._current_versions()

    def _rank(self) -> None:
        weights = {name: _rankable(name, layer) for name, layer in self._layers.items()}
        for name, weight in weights.items():
            refuse_sharded(name, weight)
        distinct = {id(weight): weight for weight in weights.values()}  # tied weights count once
        masks = dict(zip(distinct, smallest(list(distinct.values()), self._ratio), strict=True))
        self._masks = {name: masks[id(weight)] for name, weight in weights.items()}
        self._ranked = {name: weight.detach().clone() for name, weight in weights.items()}


def _unranked(layers: Mapping[str, nn.Module], ratio: float) -> GlobalRanking:
    """A copy, made while the layers' own copies may still be empty."""
    ranking = GlobalRanking({}, ratio)
    ranking._layers = layers
    return ranking


def _rankable(name: str, layer: nn.Module) -> Tensor:
    if "weight" in vars(layer) and own_parameter(layer, "weight") is None:
        raise Unsupported(
            f"layer {label(name)!r}: a hook computes its weight, as in torch.nn.utils.prune, too "
            "late to rank it with the other layers'. Use scope='layer'"
        )
    return current_weight(layer)


def refuse_sharded(name: str, weight: Tensor) -> None:
    if is_sharded(weight):
        raise Unsupported(
            f"layer {label(name)!r}: its weight is sharded, and PrunedWeights needs all of it. "
            "Under FSDP2, use scope='layer' or give masks"
        )


def current_weight(layer: nn.Module) -> Tensor:
    """The layer's weight, read without advancing a parametrisation such as spectral norm."""
    if (parameter := own_parameter(layer, "weight")) is not None:
        return parameter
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
