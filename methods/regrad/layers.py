"""Which modules of a model a rule goes on, and how rules see them."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from torch import Tensor, nn

from regrad.errors import near

Selector: TypeAlias = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Layers: TypeAlias = Selector | Sequence[Selector] | None

LINEAR_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_BY_CODE = {(kind.forward, getattr(kind, "_conv_forward", None)): kind for kind in LINEAR_LAYERS}


def select_layers(model: nn.Module, layers: Layers = None) -> dict[str, nn.Module]:
    """The modules that `layers` picks, by name, in the order of `named_modules()`.

    A glob with wildcards picks among Linear layers and convolutions, so "layer3.*" does not put
    a rule on a block and again on everything in it. An exact name, a type or a function picks
    any module. Each selector in a list must match something.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # A shared module answers to each of its names, and is returned under the first.
    named = dict(model.named_modules(remove_duplicate=False))
    picked: list[nn.Module]
    if layers is None:
        picked = [module for module in named.values() if isinstance(module, LINEAR_LAYERS)]
        if not picked:
            raise ValueError("the model has no Linear layer or convolution; pass layers=")
    else:
        selectors = layers if isinstance(layers, list | tuple) else [layers]
        if not selectors:
            raise ValueError("layers is empty; pass None for every Linear layer and convolution")
        picked = [module for selector in selectors for module in _matches(selector, named)]
    ids = set(map(id, picked))
    return {name: module for name, module in model.named_modules() if id(module) in ids}


def _matches(selector: object, named: dict[str, nn.Module]) -> list[nn.Module]:
    if isinstance(selector, str):
        if selector in named:
            return [named[selector]]
        linear = [name for name, module in named.items() if isinstance(module, LINEAR_LAYERS)]
        found = [named[name] for name in linear if fnmatchcase(name, selector)]
        wanted, hint = repr(selector), near(selector, linear or named)
    elif isinstance(selector, type):
        found = [module for module in named.values() if isinstance(module, selector)]
        types = sorted({type(module).__name__ for module in named.values()})
        wanted, hint = f"the type {selector.__name__}", near(selector.__name__, types)
    elif callable(selector) and not isinstance(selector, nn.Module):
        found = [module for name, module in named.items() if selector(name, module)]
        wanted, hint = "the function given as layers", near("", filter(None, named))
    else:
        raise TypeError(
            "layers takes a glob, a module type, fn(name, module) or a list of those, "
            f"not {type(selector).__name__}"
        )
    if not found:
        raise ValueError(f"no layer matches {wanted}. {hint}".rstrip())
    return found


def is_stock(layer: nn.Module) -> bool:
    """Whether the class computes its output by torch's own linear map and nothing more."""
    kind = type(layer)
    stock = _BY_CODE.get((kind.forward, getattr(kind, "_conv_forward", None)))
    return stock is not None and isinstance(layer, stock)


def own_parameter(layer: nn.Module, name: str) -> nn.Parameter | None:
    """The registered "weight" or "bias"; None if the layer has none, or computes it."""
    return dict(layer._parameters.items()).get(name)  # a ScriptModule's has no `get`


def as_batch(layer: nn.Module, output: Tensor) -> Tensor:
    """A module's output as rules see it: (examples, channels, *positions)."""
    if isinstance(layer, nn.Linear) or output.dim() == 1:
        return output.reshape(output.shape[:-1].numel(), output.shape[-1])
    if isinstance(layer, nn.modules.conv._ConvNd) and output.dim() == len(layer.kernel_size) + 1:
        return output.unsqueeze(0)
    return output


def label(name: str) -> str:
    """A layer's name as tables show it; the model itself has the empty name."""
    return name or "(model)"
