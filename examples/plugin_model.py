"""A model of your own. Benchmark it with

regrad bench --model examples/plugin_model.py:build:width=32
"""

import torch
from torch import nn

import regrad


def build(num_classes, channels=3, width=16):
    """The suite gives `num_classes`, and `channels` and `size` if they are asked for."""
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * width, num_classes),
    )


if __name__ == "__main__":
    report = regrad.verify(build(10), regrad.TopK(keep=0.1), torch.randn(4, 3, 16, 16))
    assert report.ok
    print(report)
