"""Image classifiers by name: a few of our own, all of torchvision's, and plug-ins."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.models.custom import SHAPE, build_custom_model, shape_parameters
from regrad_bench.models.last_build import built_once
from regrad_bench.models.small import lenet, mlp, small_cnn
from regrad_bench.models.zoo import build_zoo_model, vgg11_bn_half, zoo_names
from regrad_bench.plugins.arguments import parse_settings, settings_for
from regrad_bench.plugins.loading import find_plugin, plugin_name, split_name

__all__ = [
    "build_model",
    "check_model_name",
    "input_channels",
    "is_plugin_model",
    "model_names",
    "model_plugin",
]

MAX_WIDTH = 32768

# A builder takes the keywords `num_classes`, `channels` and `size`, and may have settings.
BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "small_cnn": small_cnn,
    "mlp": mlp,
    "lenet": lenet,
    "vgg11_bn_half": vgg11_bn_half,
}


def model_names() -> list[str]:
    return [*BUILDERS, *zoo_names()]


def is_plugin_model(text: str) -> bool:
    return split_name(text)[0] not in model_names()


def model_plugin(text: str) -> str | None:
    return plugin_name("model", text, model_names())


def check_model_name(text: str) -> tuple[str, dict[str, Any]]:
    """The name and the settings in a text such as `mlp:width=20`, or a `UserError`."""
    name, rest = split_name(text)
    if is_plugin_model(text):
        where, builder = f"Model {name!r}", find_plugin("model", name, model_names())
        settings = settings_for(builder, where, name, rest, reserved=SHAPE)
        shape_parameters(where, builder, settings)
        return name, settings
    parameters = inspect.signature(BUILDERS[name]).parameters.values() if name in BUILDERS else ()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    settings = parse_settings(f"Model {text!r}", name, rest, list(defaults))
    for key, value in settings.items():
        if isinstance(defaults[key], bool):
            if not isinstance(value, bool):
                raise UserError(f"Model {text!r}: {key} is true or false.")
        elif type(value) is not int or not 1 <= value <= MAX_WIDTH:
            raise UserError(f"Model {text!r}: {key} is a whole number from 1 to {MAX_WIDTH}.")
    return name, settings


def build_model(name: str, *, num_classes: int, channels: int, size: int) -> nn.Module:
    """A new model in train mode that maps (N, channels, size, size) to (N, num_classes) logits."""
    name, settings = check_model_name(name)
    shape = {"num_classes": num_classes, "channels": channels, "size": size}
    if is_plugin_model(name):
        builder = find_plugin("model", name, ())
        return build_custom_model(f"Model {name!r}", builder, settings, **shape)
    return built_once(_build_built_in, name, **shape, **settings)


def _build_built_in(name: str, *, channels: int, size: int, **others: Any) -> nn.Module:
    shape = {"channels": channels, "size": size, **others}
    try:
        model = BUILDERS[name](**shape) if name in BUILDERS else build_zoo_model(name, **shape)
        # In eval mode this pass changes neither running statistics nor the random state.
        with torch.no_grad():
            model.eval()(torch.zeros(1, channels, size, size))
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Model {name!r} cannot run on {size} px images ({cause}). Choose another --size."
        ) from error
    return model.train()


def input_channels(name: str, *, num_classes: int, channels: int, size: int) -> int:
    """The data's `channels`, or 3 if the data is grey and the model is written for colour."""
    if channels != 1 or not is_plugin_model(name):
        return channels
    errors = []
    for count in (1, 3):
        try:
            with torch.random.fork_rng([]):
                build_model(name, num_classes=num_classes, channels=count, size=size)
            return count
        except UserError as error:
            errors.append(error)
    # The failure to report is the one that is not about the channels.
    grey, colour = errors
    raise colour if "to have 3 channels" in str(grey) else grey
