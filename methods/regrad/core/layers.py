"""Which modules of a model a rule goes on, and how rules see them."""

import inspect
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any, TypeAlias

from torch import Tensor, nn

from regrad.core.attention import InProjection, projections_of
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


class KnownMap(nn.Module):
    """A module that can state its linear map, as a stock layer's settings do."""

    def linear_map(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        raise NotImplementedError

    def arrange(self, mask: Tensor) -> Tensor:
        """A mask of the module's weight, for the weight in that map."""
        raise NotImplementedError


def select_layers(model: nn.Module, layers: Layers = None) -> dict[str, nn.Module]:
    """Show which modules a value of `layers=` picks.

    GPT-2's `Conv1D` counts as a Linear layer. So does the input projection of
    `nn.MultiheadAttention`, as "in_proj", or "q_proj", "k_proj" and "v_proj" if the widths differ.

    Args:
        model: The model. Its own name is "".
        layers: One of these, or a list of them for their union:

            - None picks every Linear layer and convolution, the model itself included.
            - A glob such as "layer3.*" picks the Linear layers and convolutions that match, so
              that a rule does not go on a block and again on everything in it.
            - An exact name picks that module, of any type. "layer3" is the block as a whole.
            - A type such as `nn.Conv2d` picks its instances.
            - A function `fn(name, module)` picks the modules for which it is true.

    Returns:
        The modules by name, in the order of `named_modules()`. A shared one has its first name.

    Raises:
        ValueError: A selector matches nothing, or the list is empty.
        TypeError: `model` is not a module, or a selector is none of the above.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
        >>> list(regrad.select_layers(model)), list(regrad.select_layers(model, [nn.ReLU, "2"]))
        (['0', '2'], ['1', '2'])
    """
    return _select(model, layers, with_projections=True)


def select_modules(model: nn.Module, layers: Layers = None) -> dict[str, nn.Module]:
    """As `select_layers`, but only among the model's real modules."""
    return _select(model, layers, with_projections=False)


def _select(model: nn.Module, layers: Layers, with_projections: bool) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # A shared module answers to each of its names, and is returned under the first.
    named: dict[str, nn.Module] = {}
    projections = cache(projections_of)
    for name, module in model.named_modules(remove_duplicate=False):
        named[name] = module
        if with_projections and isinstance(module, nn.MultiheadAttention):
            named |= {child_name(name, key): x for key, x in projections(module).items()}
    picked: list[nn.Module]
    if layers is None:
        picked = list(filter(is_linear_layer, named.values()))
        if not picked:
            raise ValueError("the model has no Linear layer or convolution; pass layers=")
    else:
        selectors = layers if isinstance(layers, list | tuple) else [layers]
        if not selectors:
            raise ValueError("layers is empty; pass None for every Linear layer and convolution")
        picked = [module for selector in selectors for module in _matches(selector, named)]
    first = {id(module): name for name, module in reversed(named.items())}
    names = {first[id(module)] for module in picked}
    return {name: module for name, module in named.items() if name in names}


def _matches(selector: object, named: dict[str, nn.Module]) -> list[nn.Module]:
    if isinstance(selector, str):
        if selector in named:
            return [named[selector]]
        linear = [name for name, module in named.items() if is_linear_layer(module)]
        found = [named[name] for name in linear if fnmatchcase(name, selector)]
        wanted, hint = repr(selector), near(selector, linear or named)
    elif isinstance(selector, type):
        found = [
            module
            for module in named.values()
            if isinstance(module, selector) or (selector is nn.Linear and is_linear(module))
        ]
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


def is_linear_layer(module: nn.Module) -> bool:
    """Whether it is a Linear layer or a convolution."""
    return isinstance(module, LINEAR_LAYERS) or is_transposed_linear(module)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed_linear(module)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D`: a Linear layer whose weight is (inputs, outputs)."""
    return "nf" in vars(module) and any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def input_width(layer: Any) -> int:
    """The input features or channels of a Linear layer or convolution."""
    if is_transposed_linear(layer):
        weight = own_parameter(layer, "weight")
        return layer.nx if weight is None else len(weight)
    return layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels


def output_width(layer: Any) -> int:
    if is_transposed_linear(layer):
        return layer.nf
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def is_stock(layer: nn.Module) -> bool:
    """Whether the class computes its output by torch's own linear map and nothing more."""
    kind = type(layer)
    stock = _BY_CODE.get((kind.forward, getattr(kind, "_conv_forward", None)))
    if stock is not None:
        return isinstance(layer, stock)
    if is_transposed_linear(layer):
        return kind.forward.__module__ == "transformers.pytorch_utils"
    return isinstance(layer, KnownMap)


def own_parameter(layer: nn.Module, name: str) -> nn.Parameter | None:
    """The registered "weight" or "bias"; None if the layer has none, or computes it."""
    if isinstance(layer, InProjection):
        return own_parameter(layer.attention, layer.attributes.get(name, ""))
    return dict(layer._parameters.items()).get(name)  # a ScriptModule's has no `get`


def bias_parameters(layer: nn.Module) -> set[nn.Parameter]:
    """The layer's bias, or what pruning or a parametrization computes it from. No child's."""
    return {
        parameter
        for name, parameter in layer.named_parameters()
        if name.startswith("parametrizations.bias.")
        or ("." not in name and "bias" in name.split("_"))
    }


def as_batch(layer: nn.Module, output: Tensor) -> Tensor:
    """A module's output as rules see it: (examples, channels, *positions)."""
    if is_linear(layer) or output.dim() == 1:
        return output.reshape(output.shape[:-1].numel(), output.shape[-1])
    if isinstance(layer, nn.modules.conv._ConvNd) and output.dim() == len(layer.kernel_size) + 1:
        return output.unsqueeze(0)
    return output


def host_of(layer: nn.Module) -> tuple[nn.Module, dict[str, str]]:
    """The real module that holds the layer's "weight" and "bias", and its names for them."""
    if isinstance(layer, InProjection):
        return layer.attention, layer.attributes
    return layer, {"weight": "weight", "bias": "bias"}


def argument_names(layer: nn.Module) -> tuple[str, ...]:
    """Of the arguments that its class's `forward` takes by position."""
    return _positional_names(getattr(type(layer), "forward", None))


@lru_cache
def _positional_names(forward: Any) -> tuple[str, ...]:
    if not inspect.isfunction(forward):  # a ScriptModule's
        return ()
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def child_name(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def label(name: str) -> str:
    """A layer's name as tables show it; the model itself has the empty name."""
    return name or "(model)"
