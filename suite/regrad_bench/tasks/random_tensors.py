"""Single layers, or a network, on random inputs with a random dL/dy: for timing kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from regrad_bench.errors import UserError, unknown
from regrad_bench.models import MAX_WIDTH, build_model, check_model_name, model_names
from regrad_bench.plugins.arguments import settings_for
from regrad_bench.plugins.loading import split_name
from regrad_bench.records import Cell, Digests
from regrad_bench.tasks.spec import SUBSETS, TaskSpec, Tried
from regrad_bench.tasks.workload import Batch, Workload

IMAGENET_SIZE, IMAGENET_CLASSES = 224, 1000
# How many the network has of each (channels, side of the input at 224 px, stride).
RESNET_50_CONVOLUTIONS = {
    (64, 56, 1): 3,
    (128, 56, 2): 1,
    (128, 28, 1): 3,
    (256, 28, 2): 1,
    (256, 14, 1): 5,
    (512, 14, 2): 1,
    (512, 7, 1): 2,
}

Built = tuple[nn.Module, list[tuple[int, ...]]]  # with the shape of one example of each input


class SideBySide(nn.ModuleList):
    """Layers that each take an input of their own."""

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def conv3x3(size: int, channels: int = 64, stride: int = 1) -> Built:
    return _convolutions([(channels, size, stride)])


def resnet50_convs(size: int) -> Built:
    return _convolutions(
        [
            (channels, max(1, side * size // IMAGENET_SIZE), stride)
            for (channels, side, stride), count in RESNET_50_CONVOLUTIONS.items()
            for _ in range(count)
        ]
    )


def linear(size: int, width: int = 8192) -> Built:
    return nn.Linear(width, width), [(width,)]


LAYERS: dict[str, Callable[..., Built]] = {
    each.__name__: each for each in (conv3x3, resnet50_convs, linear)
}


def _convolutions(shapes: Sequence[tuple[int, int, int]]) -> Built:
    layers = SideBySide(nn.Conv2d(c, c, 3, stride, 1, bias=False) for c, _, stride in shapes)
    return layers, [(c, side, side) for c, side, _ in shapes]


def _network(text: str, size: int) -> Built:
    model = build_model(text, num_classes=IMAGENET_CLASSES, channels=3, size=size)
    return model, [(3, size, size)]


def _builder(text: str) -> Callable[[int], Built]:
    where, (name, rest) = f"Model {text!r}", split_name(text)
    if name in model_names():
        check_model_name(text)
        return partial(_network, text)
    if name not in LAYERS:
        raise unknown("model for random tensors", name, [*LAYERS, *model_names()])
    settings = settings_for(LAYERS[name], where, name, rest, reserved=["size"])
    for key, value in settings.items():
        if type(value) is not int or not 1 <= value <= MAX_WIDTH:
            raise UserError(f"{where}: {key} is a whole number from 1 to {MAX_WIDTH}.")
    return partial(LAYERS[name], **settings)


class _GivenGradient(torch.autograd.Function):
    """A loss without a value, whose passes launch nothing: only the model's time is measured."""

    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.grads = grads
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.grads


@dataclass(frozen=True)
class RandomBatch(Batch):
    tensors: tuple[Tensor, ...]
    grads: tuple[Tensor, ...]  # dL/dy of each output
    input_gradient: bool  # as a layer inside a network must compute

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """New leaves, so that no step adds its gradient to the last one's."""
        return tuple(x.detach().requires_grad_(self.input_gradient) for x in self.tensors)

    def loss(self, output: Tensor | list[Tensor]) -> Tensor:
        pairs = zip(_listed(output), self.grads, strict=True)
        return torch.stack([(y * grad).sum() for y, grad in pairs]).sum()

    def loss_of(self, model: nn.Module) -> Tensor:
        return _GivenGradient.apply(self.grads, *_listed(model(*self.inputs)))


def _listed(output: Tensor | list[Tensor]) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else output


@dataclass(frozen=True)
class RandomWorkload(Workload):
    kind = "A model on random tensors"

    def new_model(self) -> nn.Module:
        return self._built()[0]

    def first_batch(self) -> RandomBatch:
        return self._batch

    def _built(self) -> Built:
        with torch.device(self.cell.device):
            model, shapes = _builder(self.cell.model)(self.cell.size)
        return model.to(**self.placement), shapes

    @cached_property
    def _batch(self) -> RandomBatch:
        cell, placement = self.cell, self.placement
        torch.manual_seed(cell.recipe.seeds[0])
        model, shapes = self._built()
        drawn = (torch.randn(cell.batch, *shape, device=cell.device) for shape in shapes)
        tensors = tuple(
            x.to(**placement) if x.ndim == 4 else x.to(placement["dtype"]) for x in drawn
        )
        with torch.no_grad():
            grads = tuple(map(torch.randn_like, _listed(model(*tensors))))
        return RandomBatch(tensors, grads, input_gradient=split_name(cell.model)[0] in LAYERS)


@dataclass(frozen=True)
class RandomTensors(TaskSpec):
    measures = ("speed", "memory")
    not_taken = ("task", *SUBSETS, "budgets", "tune")
    why_not_taken = "Nothing is trained on random tensors."

    @classmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        _builder(choice["model"])
        return cls(choice["model"], choice["data"]), {"size": choice["size"] or IMAGENET_SIZE}

    def load(self, cell: Cell) -> RandomWorkload:
        return RandomWorkload(cell)

    def digests(self, cell: Cell, loading: bool) -> Digests:
        return {}
