"""Models that train in minutes on a CPU."""

from collections import OrderedDict

from torch import nn

CNN_WIDTHS = (16, 32, 64, 64, 128, 128)
CNN_POOLED_AFTER = (2, 4)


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


def mlp(
    *, num_classes: int, channels: int, size: int, width: int = 500, bias: bool = True
) -> nn.Module:
    """Two hidden layers, `fc1` and `fc2`, then `fc3`."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(channels * size * size, width, bias),
            relu1=nn.ReLU(),
            fc2=nn.Linear(width, width, bias),
            relu2=nn.ReLU(),
            fc3=nn.Linear(width, num_classes, bias),
        )
    )


def lenet(*, num_classes: int, channels: int, size: int, width: int = 16) -> nn.Module:
    """Two pooled 5×5 convolutions, `conv1` and `conv2`, then `fc1` and `fc2`."""
    side = max(1, (size - 12) // 4)
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, width, 5),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(width, 2 * width, 5),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(2 * width * side * side, 8 * width),
            relu3=nn.ReLU(),
            fc2=nn.Linear(8 * width, num_classes),
        )
    )
