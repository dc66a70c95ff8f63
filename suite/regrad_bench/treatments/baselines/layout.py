"""The model in `channels_last`, against the same model as it is."""

import torch
from torch import nn

import regrad


def to_channels_last(model: nn.Module) -> None:
    """The images need no change, since a convolution's output follows its filters."""
    filters = [each for each in model.parameters() if each.ndim == 4]
    if len(filters) < 2:  # as a ViT, whose one convolution cuts the patches
        raise regrad.Unsupported("the layout matters only between 2D convolutions")
    before = [each.stride() for each in filters]
    model.to(memory_format=torch.channels_last)
    if before == [each.stride() for each in filters]:
        raise regrad.Unsupported("the model is in channels_last already")
