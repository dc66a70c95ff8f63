"""`Int8`, whose own methods compute the layer's linear map."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from regrad.core.layers import Layers, input_width, output_width, select_layers
from regrad.methods.int8_ranking import FEWEST_CHANNELS
from regrad.rules import Int8
from regrad.runtime.kind import KINDS, LayerKind, Request, RuleCall, with_projections


class Quantizing(LayerKind):
    depth = 60
    replaces_backward = True

    def select_layers(self, rule: Any, model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
        chosen = with_projections(model, select_layers(model, layers))
        if layers is not None:
            return chosen
        plain = {name: layer for name, layer in chosen.items() if _is_plain(layer)}
        return {name: layer for name, layer in plain.items() if _is_wide(layer)} or plain or chosen

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        call.linear_map = partial(call.by_method, None)
        return inner()


KINDS.register(Int8)(Quantizing())


def _is_plain(layer: nn.Module) -> bool:
    return getattr(layer, "groups", 1) == 1 and not getattr(layer, "transposed", False)


def _is_wide(layer: nn.Module) -> bool:
    inputs = input_width(layer) or FEWEST_CHANNELS  # a lazy layer does not know yet
    return min(inputs, output_width(layer)) >= FEWEST_CHANNELS
