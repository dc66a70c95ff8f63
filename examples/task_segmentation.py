"""A task of your own: label each pixel of a noisy picture as background, diamond or square.

regrad bench --task examples/task_segmentation.py:Shapes --measure speed,memory,accuracy
"""

from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, one_hot
from torch.utils.data import Dataset

import regrad
import regrad_bench

SIDE, CLASSES = 24, 3


class Pictures(Dataset):
    """A diamond and a square of one brightness, so that only their shapes tell them apart."""

    def __init__(self, count, flip=False):
        self.flip = flip
        grid = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2)
        self.masks = torch.zeros(count, SIDE, SIDE, dtype=torch.long)
        for label, norm, radius in (1, 1, 5), (2, torch.inf, 3):
            centres = torch.randint(4, SIDE - 4, (count, 1, 1, 2))
            self.masks[(grid - centres).float().norm(norm, dim=-1) <= radius] = label
        self.images = (self.masks > 0) + 0.3 * torch.randn(count, SIDE, SIDE)

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        image, mask = self.images[index, None], self.masks[index]
        if self.flip and torch.rand(()) < 0.5:  # a rule and its dense baseline get the same flips
            image, mask = image.flip(-1), mask.flip(-1)
        return {"image": image, "mask": mask}


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        wide = 2 * width
        self.stem = block(1, width)
        self.coarse = nn.Sequential(block(width, wide, 2), block(wide, wide), block(wide, wide))
        self.merge = block(wide + width, width)
        self.head = nn.Conv2d(width, CLASSES, 1)

    def forward(self, image):
        fine = self.stem(image)
        coarse = interpolate(self.coarse(fine), scale_factor=2)
        return self.head(self.merge(torch.cat([fine, coarse], dim=1)))


class Shapes(regrad_bench.Task):
    metric_name = "mean IoU"
    defaults: ClassVar = {"batch": 8, "optimizer": "adamw", "lr": 0.02, "epochs": 4}

    def __init__(self, width=8):  # as in task_segmentation.py:Shapes:width=32
        self.width = width

    def model(self):
        return UNet(self.width)

    def data(self):
        return Pictures(512, flip=True), Pictures(64), Pictures(128)

    def loss(self, model, batch):
        return cross_entropy(model(batch["image"]), batch["mask"])

    def metric(self, model, batch):
        """Each picture's intersection over union, averaged over the classes."""
        found = one_hot(model(batch["image"]).argmax(1), CLASSES).bool()
        true = one_hot(batch["mask"], CLASSES).bool()
        return ((found & true).sum((1, 2)) / (found | true).sum((1, 2)).clamp(min=1)).mean(1)


if __name__ == "__main__":
    task = Shapes()
    train, _, _ = task.data()
    batch = task.collate([train[index] for index in range(4)])
    report = regrad.verify(task.model(), regrad.TopK(keep=0.1), batch, forward=task.loss)
    assert report.ok
    print(report)
