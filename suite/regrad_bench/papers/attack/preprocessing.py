"""A pretrained model's own image processor, on tensors that carry a gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize, to_pil_image

PROBE_SIDE = 96
MOST_ERROR = 0.02  # of the range of the processor's output; it rounds a resized image to bytes


@dataclass(frozen=True)
class Preprocessing:
    """From NCHW images on the scale 0 to 1 to a network's input."""

    processor: Any
    resizes: bool  # and crops, as the processor says
    side: int | None = None  # to resize to in place of that

    def __call__(self, images: Tensor) -> Tensor:
        if self.side:
            images = resize(images, [self.side] * 2)
        # Resizing with antialiasing is not there for half precision.
        precise = images.to(torch.promote_types(images.dtype, torch.float32))
        if timm := getattr(self.processor, "val_transforms", None):
            inputs = (timm if self.resizes else timm.transforms[-1])(precise)
        else:
            unsized = {} if self.resizes else {"do_resize": False, "do_center_crop": False}
            options = {"return_tensors": "pt", "input_data_format": "channels_first", **unsized}
            inputs = self.processor(255 * precise, **options).pixel_values
        return inputs.to(images.dtype).contiguous(memory_format=torch.channels_last)


def probe_image() -> Tensor:
    """One smooth image on whole levels, whose channels all differ."""
    ramp = torch.linspace(0, 255, PROBE_SIDE).round().expand(PROBE_SIDE, -1) / 255
    return torch.stack([ramp, ramp.T, ramp.flip(1)])[None]


def check_on_tensors(processor: Any) -> None:
    """Raise unless it treats a tensor as it does an image file, and passes the gradient on."""
    image = probe_image()
    picture = to_pil_image((255 * image[0]).round().byte())
    wanted = processor(picture, return_tensors="pt").pixel_values
    with torch.enable_grad():
        got = Preprocessing(processor, resizes=True)(image.requires_grad_())
    if not got.requires_grad:
        raise ValueError("no gradient passes through it")
    spread = wanted.max() - wanted.min()
    if got.shape != wanted.shape or not (got - wanted).abs().max() <= MOST_ERROR * spread:
        raise ValueError("it treats a tensor otherwise than an image file")
