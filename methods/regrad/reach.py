"""Cases in which torch would go around a layer's `forward`, and so around its rule."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.hooks import RemovableHandle

from regrad.errors import Unsupported
from regrad.layers import label


def warn_if_bypassed(
    name: str, layer: nn.Module, called: Callable[[], bool]
) -> RemovableHandle | None:
    """Warn if the layer's weight gets a gradient before the layer is called."""

    def warn(_: Tensor | None = None) -> None:
        if called():  # a compiled call cannot remove this hook
            return
        warnings.warn(
            f"the rule does not reach layer {label(name)!r}: its weight is used without calling "
            "the layer. Its gradients stay dense; leave it out of layers= to say so",
            RuntimeWarning,
            stacklevel=2,
        )

    parameter = next(layer.parameters(), None)
    if isinstance(layer, NonDynamicallyQuantizableLinear):  # attention's out_proj, frozen or not
        warn()
    elif parameter is not None and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
        return parameter.register_hook(warn)
    return None


def block_fast_path(layer: nn.Module) -> RemovableHandle:
    """In inference, a transformer layer reads its children's weights unless one has a hook."""
    return layer.register_forward_pre_hook(_nothing)


def refuse_tracing(name: str) -> None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise Unsupported(
            f"layer {label(name)!r} has a rule, which an exported or traced graph cannot hold. "
            "Remove or pause the rule first"
        )


def _nothing(*_: object) -> None:
    pass
