"""`torch.compile`, with its defaults."""

from types import MethodType
from typing import Any

from torch import nn


def compile_model(model: nn.Module) -> None:
    if type(model).forward.__module__.startswith("torch."):
        # torch 2.9 starts no graph in its own code, and would run a Sequential uncompiled.
        vars(model)["forward"] = MethodType(_forward, model)
    model.compile()


def _forward(model: nn.Module, *inputs: Any) -> Any:
    return type(model).forward(model, *inputs)
