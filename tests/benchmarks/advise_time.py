"""How long `advise` takes on torchvision's ResNet-18 at 64 px and batch 64, on an idle machine."""

from time import perf_counter

import torch
from machine import print_machine
from torchvision.models import resnet18

import regrad_bench


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


if __name__ == "__main__":
    print_machine()
    torch.manual_seed(0)
    model, batch = resnet18(), (torch.randn(64, 3, 64, 64), torch.randint(1000, (64,)))
    start = perf_counter()
    print(f"\n{regrad_bench.advise(model, batch, loss)}")
    print(f"\nadvise took {perf_counter() - start:.0f} s.")
