"""Image classifiers by name: a few of our own, and all of torchvision's."""

from collections.abc import Callable

import torch
from torch import nn

from regrad_bench.errors import UserError, unknown
from regrad_bench.models.small import mlp, small_cnn
from regrad_bench.models.zoo import build_zoo_model, vgg11_bn_half, zoo_names

__all__ = ["build_model", "check_model_name", "model_names"]

# A builder takes the keywords `num_classes`, `channels` and `size`.
BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "small_cnn": small_cnn,
    "mlp": mlp,
    "vgg11_bn_half": vgg11_bn_half,
}


def model_names() -> list[str]:
    return [*BUILDERS, *zoo_names()]


def check_model_name(name: str) -> None:
    """Raise a `UserError` with the near choices unless `name` is a model."""
    if name not in model_names():
        raise unknown("model", name, model_names())


def build_model(name: str, *, num_classes: int, channels: int, size: int) -> nn.Module:
    """A new model in train mode that maps (N, channels, size, size) to (N, num_classes) logits."""
    check_model_name(name)
    shape = {"num_classes": num_classes, "channels": channels, "size": size}
    try:
        model = BUILDERS[name](**shape) if name in BUILDERS else build_zoo_model(name, **shape)
        # In eval mode this trial changes neither running statistics nor the random state.
        with torch.no_grad():
            model.eval()(torch.zeros(1, channels, size, size))
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Model {name!r} cannot run on {size} px images ({cause}). Choose another --size."
        ) from error
    return model.train()
