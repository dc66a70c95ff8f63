"""The layers, memory layouts and rules that the contracts go through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regrad.rules import PrunedWeights, Rule, Sample, TopK

IMAGES = (3, 6, 9, 8)
# How to build each layer, and the shape of its input.
LAYERS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "linear": (lambda: nn.Linear(20, 13), (5, 20)),
    "linear square": (lambda: nn.Linear(8, 8), (8, 8)),
    "linear on sequences": (lambda: nn.Linear(20, 13), (2, 3, 20)),
    "linear on a vector": (lambda: nn.Linear(20, 13, bias=False), (20,)),
    "conv": (lambda: nn.Conv2d(6, 10, 3, padding=1), IMAGES),
    "conv wide": (lambda: nn.Conv2d(40, 35, 3, padding=1, bias=False), (2, 40, 12, 12)),
    "conv 1x1": (lambda: nn.Conv2d(6, 10, 1, stride=2), IMAGES),
    "conv strided": (lambda: nn.Conv2d(6, 10, (5, 2), (2, 3), (3, 0)), IMAGES),
    "conv dilated": (lambda: nn.Conv2d(6, 10, 3, dilation=2, padding="valid"), IMAGES),
    "conv same": (lambda: nn.Conv2d(6, 10, (4, 3), padding="same"), IMAGES),
    "conv reflect": (lambda: nn.Conv2d(6, 10, 3, padding=1, padding_mode="reflect"), IMAGES),
    "conv circular": (lambda: nn.Conv2d(6, 10, 3, padding=2, padding_mode="circular"), IMAGES),
    "conv unbatched": (lambda: nn.Conv2d(6, 10, 3), IMAGES[1:]),
    "grouped": (lambda: nn.Conv2d(6, 12, 3, groups=3), IMAGES),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, 2, 1, groups=6), IMAGES),
    "conv1d": (lambda: nn.Conv1d(6, 10, 4, padding="same"), (3, 6, 17)),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2, stride=(1, 2, 1)), (2, 4, 4, 5, 3)),
    "transposed1d": (lambda: nn.ConvTranspose1d(6, 10, 3, dilation=2), (3, 6, 7)),
    "transposed2d": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1), IMAGES),
    "transposed grouped": (lambda: nn.ConvTranspose2d(6, 12, 2, 2, groups=3), IMAGES),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (2, 4, 3, 3, 3)),
}
RULES: dict[str, Rule] = {
    "example": TopK(keep=0.2),
    "map": TopK(keep=0.2, scope="map"),
    "channel": TopK(keep=0.4, scope="channel"),
    "one channel, dense bias": TopK(k=1, scope="channel", dense_bias=True),
    "count, dense bias": TopK(k=3, dense_bias=True),
    "everything": TopK(keep=1),
    "sample": Sample(0.3),
    "sample by variance": Sample(variance=0.5, weight_keep=0.6),
    "sample positions": Sample(0.5, 0.3, scope="position"),
    "pruned backward": PrunedWeights(0.6),
    "pruned both": PrunedWeights(0.6, scope="layer", passes="both"),
}


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": Tensor.contiguous,
    "channels_last": channels_last,
}


def make_case(
    name: str, layout: str = "contiguous", dtype: torch.dtype = torch.float32
) -> tuple[Any, Tensor, Tensor]:
    """A layer, an input and a dL/dy, on the CPU and the same every time."""
    torch.default_generator.manual_seed(0)
    (build, shape), arrange = LAYERS[name], LAYOUTS[layout]
    layer, x = build().to(dtype), arrange(torch.randn(shape, dtype=dtype))
    layer.weight.data = arrange(layer.weight.data)
    return layer, x, arrange(torch.randn(layer(x).shape, dtype=dtype))
