"""A user's own model, fitted to what the suite expects: images in, one tensor of logits out."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad_bench.errors import UserError
from regrad_bench.models.freshness import reuse_problem
from regrad_bench.plugins.loading import call_plugin, describe_error

SHAPE = ("num_classes", "channels", "size")
_TRIAL_IMAGES = 2  # one alone would not survive a squeeze()


def shape_parameters(where: str, builder: Any, settings: Mapping[str, Any]) -> dict[str, str]:
    """The builder's parameters that the data decides, each with its meaning in `SHAPE`."""
    if isinstance(builder, nn.Module):
        raise UserError(f"{where} is a model. Name a function or a class that builds a new one.")
    parameters = inspect.signature(builder).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    taken = {p.name: p.name for p in named if p.name in SHAPE}
    unset = [p.name for p in named if p.default is p.empty and p.name not in (*SHAPE, *settings)]
    if "num_classes" not in taken:
        if len(unset) == 1:  # such as `n_classes`; if it means something else, the output shows it
            taken[unset.pop()] = "num_classes"
        elif any(p.kind is p.VAR_KEYWORD for p in parameters):
            taken["num_classes"] = "num_classes"
    if unset:
        raise UserError(
            f"{where} needs {' and '.join(unset)}. A model is given num_classes, channels and "
            f"size by those names; set the rest after a colon, as in :{unset[0]}=32."
        )
    return taken


def build_custom_model(
    where: str, builder: Callable[..., Any], settings: Mapping[str, Any], **shape: int
) -> nn.Module:
    taken = shape_parameters(where, builder, settings)
    model = call_plugin(where, builder, {key: shape[taken[key]] for key in taken} | dict(settings))
    if not isinstance(model, nn.Module):
        raise UserError(f"{where} gives {type(model).__name__}, not a torch.nn.Module.")
    if not list(model.parameters()):
        raise UserError(f"{where} has no parameters.")
    if problem := reuse_problem(model, "function"):
        raise UserError(f"{where} {problem}")

    # A hook leaves the layers' names as the user knows them, which a wrapper would not.
    model.register_forward_hook(partial(_logits, where, shape["num_classes"]))
    _try_out(where, model, shape["channels"], shape["size"])
    return model


def _try_out(where: str, model: nn.Module, channels: int, size: int) -> None:
    like = next(model.parameters())
    images = torch.zeros(_TRIAL_IMAGES, channels, size, size, dtype=like.dtype, device=like.device)
    model.eval()  # so running statistics stay as they are
    try:
        with torch.no_grad():
            model(images)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{where} cannot run on {channels}-channel images of {size} px: "
            f"{describe_error(error)}. It is given `channels` and `size` if it has parameters "
            "of those names, and --size sets the size."
        ) from error
    model.train()


def _logits(where: str, classes: int, _: nn.Module, args: tuple[Tensor], output: Any) -> Tensor:
    """The output itself, its `logits`, or else the first tensor in it that has their shape."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    parts = output if isinstance(output, tuple | list) else [output]
    wanted = (len(args[0]), classes)
    for part in parts:
        if isinstance(part, Tensor) and part.shape == wanted:
            return part
    found = [tuple(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
    raise UserError(
        f"{where} gives {' and '.join(map(str, found))} for {wanted[0]} images of {classes} "
        f"classes. It must give logits of shape {wanted}."
    )
