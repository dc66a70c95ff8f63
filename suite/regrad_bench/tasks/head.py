"""A model's output layer: the last Linear layer or convolution to run."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

import regrad
from regrad_bench.errors import UserError


def output_layer(model: nn.Module, run: Callable[[], object]) -> nn.Module | None:
    """It need not be the last that was registered. `run` makes a forward pass."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:  # with gradients, which a loss may itself take
        for layer in regrad.select_layers(model, None).values():
            hooks.enter_context(layer.register_forward_hook(lambda it, *_: called.append(it)))
        run()
    return called[-1] if called else None


def output_parameters(model: nn.Module, run: Callable[[], object]) -> frozenset[str]:
    if (layer := output_layer(model, run)) is None:
        raise UserError("head_lr is for the last Linear layer or convolution, and none is called.")
    own = set(layer.parameters())
    return frozenset(name for name, parameter in model.named_parameters() if parameter in own)
