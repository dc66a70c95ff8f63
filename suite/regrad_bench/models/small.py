"""Models that train in minutes on a CPU."""

from collections import OrderedDict

from torch import nn

CNN_WIDTHS = (16, 32, 64, 64, 128, 128)
CNN_POOLED_AFTER = (2, 4)
MLP_WIDTH = 500


def small_cnn(*, num_classes: int, channels: int, size: int) -> nn.Module:
    """Six 3×3 convolutions with batch norm, named `conv1` to `conv6`, then `fc`."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, width in enumerate(CNN_WIDTHS, start=1):
        layers[f"conv{number}"] = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers[f"bn{number}"] = nn.BatchNorm2d(width)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
        if number in CNN_POOLED_AFTER:
            layers[f"pool{number}"] = nn.MaxPool2d(2)
        channels = width
    layers["avgpool"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    layers["fc"] = nn.Linear(channels, num_classes)
    return nn.Sequential(layers)


def mlp(*, num_classes: int, channels: int, size: int) -> nn.Module:
    """Two hidden layers, `fc1` and `fc2`, then `fc3`."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(channels * size * size, MLP_WIDTH),
            relu1=nn.ReLU(),
            fc2=nn.Linear(MLP_WIDTH, MLP_WIDTH),
            relu2=nn.ReLU(),
            fc3=nn.Linear(MLP_WIDTH, num_classes),
        )
    )
