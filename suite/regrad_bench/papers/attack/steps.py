"""The targeted attack of Zhao et al. (2021): the logit loss, with the three aids to transfer."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad
from torchvision.transforms.v2.functional import gaussian_blur

# In levels of a byte, so that an attacked image can be saved as it is.
BUDGET, STEP = 16, 2
SMOOTHING_SIDE, SMOOTHING_SIGMA = 5, 2 / 3  # the kernel spans three deviations each way
DIVERSE_FRACTION, DIVERSE_GROWTH = 0.7, 330 / 299


def attack_steps(
    model: nn.Module, clean: Tensor, targets: Tensor, generator: torch.Generator
) -> Iterator[Tensor]:
    """The uint8 images after each iteration, without end."""
    like = next(model.parameters())
    images = clean.to(like.device, torch.float32)
    low, high = (images - BUDGET).clamp(min=0), (images + BUDGET).clamp(max=255)
    momentum = torch.zeros_like(images)
    while True:
        seen = (images / 255).to(like.dtype).requires_grad_()
        logits = model(_resize_and_pad(seen, generator))
        (grad,) = torch.autograd.grad(
            logits.gather(1, targets.to(like.device)[:, None]).sum(), seen
        )
        grad = gaussian_blur(grad.float(), [SMOOTHING_SIDE] * 2, [SMOOTHING_SIGMA] * 2)
        if not grad.isfinite().all():
            raise FloatingPointError("the gradient of the images is not finite")
        momentum += grad / grad.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
        images = (images + STEP * momentum.sign()).clamp(low, high)
        yield images.to(torch.uint8)


def _resize_and_pad(images: Tensor, generator: torch.Generator) -> Tensor:
    chance, growth, down, across = torch.rand(4, generator=generator).tolist()
    if chance >= DIVERSE_FRACTION:
        return images
    size = images.shape[-1]
    padded = round(size * DIVERSE_GROWTH)
    resized = size + int(growth * (padded - size))
    spare = padded - resized
    top, left = int(down * (spare + 1)), int(across * (spare + 1))
    return pad(interpolate(images, resized), [left, spare - left, top, spare - top])
