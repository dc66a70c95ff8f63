"""Which layers of a model get a cell's rule."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import call

from torch import Tensor, nn

import regrad
from regrad_bench.errors import UserError

LAYER_TYPES = {"conv": nn.modules.conv._ConvNd, "linear": nn.Linear}


def match_layers(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The layers that any pattern matches. Each, a glob or a key of `LAYER_TYPES`, must hit."""
    matched: set[str] = set()
    for pattern in patterns:
        try:
            matched.update(regrad.select_layers(model, LAYER_TYPES.get(pattern, pattern)))
        except ValueError as error:
            raise UserError(str(error)) from error
    return list(regrad.select_layers(model, list(matched))) if matched else []


def hidden_layers(
    model: nn.Module, *inputs: Tensor, forward: Callable[..., object] = call
) -> list[str]:
    """Every Linear and convolution but the last to run, which need not be the last registered."""
    layers = regrad.select_layers(model, None)
    called: list[nn.Module] = []
    with ExitStack() as hooks:  # with gradients, which a loss may itself take
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(lambda it, *_: called.append(it)))
        forward(model, *inputs)
    if hidden := [name for name, layer in layers.items() if [layer] != called[-1:]]:
        return hidden
    raise UserError(
        "The model's only Linear or convolution is its output layer, which stays dense unless "
        "--layers names it."
    )
