"""The usual augmentation of CIFAR, drawn from a given generator so that baselines see the same."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def shift_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image by up to an eighth of its side, and mirror half of them."""
    count, size = len(images), images.shape[-1]
    reach = size // 8
    windows = pad(images, [reach] * 4).unfold(2, size, 1).unfold(3, size, 1)
    top, left = torch.randint(2 * reach + 1, (2, count), generator=generator)
    shifted = windows[torch.arange(count), :, top, left]
    return shifted.where(torch.rand(count, 1, 1, 1, generator=generator) < 0.5, shifted.flip(-1))
