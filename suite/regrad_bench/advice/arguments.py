"""What `advise` accepts from Python, and in which mode it measures a model."""

import warnings
from collections.abc import Iterator
from numbers import Real

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from regrad_bench.config.choices import optimizers
from regrad_bench.errors import UserError, unknown
from regrad_bench.tasks.user.methods import described


def check_arguments(
    model: object, batch: object, loss: object, memory: object, optimizer: str
) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {described(model)}.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel, torch._dynamo.OptimizedModule
    if isinstance(model, wrappers):
        raise UserError(f"Give the model itself, not the {type(model).__name__} around it.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy layers. Run it once, so that they get their weights.")
    if not any(each.requires_grad for each in model.parameters()):
        raise UserError("No parameter of the model requires a gradient.")
    if len(devices := {str(each.device) for each in model.parameters()}) > 1 or "meta" in devices:
        raise UserError(f"The weights must be on one real device, not on {sorted(devices)}.")
    if isinstance(batch, DataLoader | Dataset | Iterator):
        raise UserError(f"batch must be one batch, as next(iter(loader)), not {described(batch)}.")
    if isinstance(loss, nn.modules.loss._Loss) or not callable(loss):
        raise UserError(
            f"loss must be a function of (model, batch) that runs the model, not {described(loss)}."
        )
    if memory is not None and not (isinstance(memory, Real) and float(memory) > 0):
        raise UserError(f"memory must be a number of bytes above 0, such as 2e9, not {memory!r}.")
    if optimizer not in optimizers():
        raise unknown("optimizer", str(optimizer), optimizers())


def needs_training_mode(model: nn.Module) -> bool:
    """As after `from_pretrained`, also once peft has put new modules around some of its layers.

    Any other mix of modes may be meant, as with a frozen backbone or batch norm.
    """
    in_eval_mode = [module for module in model.modules() if not module.training]
    adapters = [child for module in in_eval_mode for child in module.children() if child.training]
    wrapped = (layer for adapter in adapters for layer in adapter.children() if not layer.training)
    return len(in_eval_mode) == len(list(model.modules())) or any(
        weight.ndim > 1 for layer in wrapped for weight in layer.parameters(recurse=False)
    )


def warn_of_eval_mode(model: nn.Module) -> None:
    """A layer in eval mode keeps its float forward pass, so the mode changes time and error."""
    has_weights_in_eval_mode = any(
        not module.training and any(x.requires_grad and x.ndim > 1 for x in module.parameters())
        for module in model.modules()
    )
    if has_weights_in_eval_mode and not needs_training_mode(model):
        warnings.warn(
            "Part of the model that is trained is in eval mode, and is measured so. If your loop "
            "calls model.train(), call it before advise.",
            stacklevel=4,
        )
