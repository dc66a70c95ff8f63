"""`torch.compile`, with its defaults."""

from torch import nn


def compile_model(model: nn.Module) -> None:
    model.compile()
