"""What is timed: ResNet-50's 3×3 convolutions, a wide Linear, and the whole of ResNet-50."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torchvision
from torch import Tensor, nn

import regrad

KEEP = 0.125

# (channels, side of the input at 224 px, stride) of each, with how many the network has.
RESNET_50_CONVOLUTIONS = Counter(
    {
        (64, 56, 1): 3,
        (128, 56, 2): 1,
        (128, 28, 1): 3,
        (256, 28, 2): 1,
        (256, 14, 1): 5,
        (512, 14, 2): 1,
        (512, 7, 1): 2,
    }
)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    build: Callable[[], nn.Module]
    input_shapes: Sequence[tuple[int, ...]]
    rules: Sequence[regrad.Rule]  # whole channels, whole positions, single entries
    layers: str | None = None  # that get the rule
    input_gradient: bool = True  # as a layer inside a network must compute


class SideBySide(nn.ModuleList):
    """Layers that each take an input of their own."""

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def targets() -> list[Case]:
    """The two cases that the kernels are designed for, and a whole network."""
    rules = [
        regrad.TopK(k=512, scope="channel"),
        regrad.Sample(512 / 8192, scope="position"),
        regrad.TopK(k=512),
    ]
    return [
        convolutions("ResNet-50's 3×3 convolutions", list(RESNET_50_CONVOLUTIONS.elements())),
        Case("Linear 8192 → 8192", partial(nn.Linear, 8192, 8192), [(1024, 8192)], rules),
        Case(
            "ResNet-50, rule on its 3×3 convolutions",
            torchvision.models.resnet50,
            [(256, 3, 224, 224)],
            _rules(),
            layers="layer*.conv2",
            input_gradient=False,
        ),
    ]


def single_convolutions() -> list[Case]:
    """Where the time of the first target goes."""
    return [
        convolutions("Conv2d, {} channels, {} px, stride {}".format(*shape), [shape])
        for shape in RESNET_50_CONVOLUTIONS
    ]


def convolutions(name: str, shapes: Sequence[tuple[int, int, int]], batch: int = 256) -> Case:
    def build() -> nn.Module:
        return SideBySide(nn.Conv2d(c, c, 3, stride, 1, bias=False) for c, _, stride in shapes)

    return Case(name, build, [(batch, c, side, side) for c, side, _ in shapes], _rules())


def _rules() -> list[regrad.Rule]:
    return [
        regrad.TopK(KEEP, scope="channel"),
        regrad.Sample(KEEP, scope="position"),
        regrad.TopK(KEEP),
    ]
