"""Image classification with cross-entropy and top-1 accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from regrad_bench.data import DEFAULT_DATA, Data, Split, load_data, resolve_data
from regrad_bench.data.augment import shift_and_flip
from regrad_bench.data.cache import command_token
from regrad_bench.data.identity import DataIdentity
from regrad_bench.data.sources import ENTRY_POINTS, NAMED, data_plugin, identify_data
from regrad_bench.errors import UserError
from regrad_bench.models import (
    build_model,
    check_model_name,
    input_channels,
    is_plugin_model,
    model_plugin,
)
from regrad_bench.plugins.digests import code_digests, plugin_digests
from regrad_bench.plugins.labels import with_full_path
from regrad_bench.records import Cell, Digests
from regrad_bench.tasks.named import check_is_cifar_10
from regrad_bench.tasks.spec import TaskSpec, Tried
from regrad_bench.tasks.workload import ScoredBatch, TrainingWorkload


@dataclass(frozen=True)
class ImageBatch(ScoredBatch):
    images: Tensor
    labels: Tensor

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.images,)

    def loss(self, logits: Tensor) -> Tensor:
        return cross_entropy(logits, self.labels)

    def metric_of(self, model: nn.Module) -> Tensor:
        """A prediction with a NaN is never right."""
        top, predicted = model(self.images).max(dim=1)
        return (predicted == self.labels) & ~top.isnan()


@dataclass(frozen=True)
class ImageWorkload(TrainingWorkload):
    kind = "Image classification"
    data: Data
    model_source: str | None = None  # with a plug-in's path, which the cell does not hold

    def __post_init__(self) -> None:
        if self.cell.batch > len(self.data.train):
            raise UserError(
                f"A batch of {self.cell.batch} is more than the {len(self.data.train)} training "
                f"images of {self.cell.data}. Choose a smaller batch."
            )

    @cached_property
    def channels(self) -> int:
        """Of the images that the model gets."""
        return input_channels(
            self.model_source or self.cell.model,
            num_classes=self.data.num_classes,
            channels=self.data.channels,
            size=self.cell.size,
        )

    def new_model(self) -> nn.Module:
        model = build_model(
            self.model_source or self.cell.model,
            num_classes=self.data.num_classes,
            channels=self.channels,
            size=self.cell.size,
        )
        return model.to(**self.placement).train()

    def batch(
        self, split: Split, indices: Tensor, augment: torch.Generator | None = None
    ) -> ImageBatch:
        images = self.images(split, indices)
        if augment:
            images = shift_and_flip(images, augment)
        return ImageBatch(images.to(**self.placement), split.labels[indices].to(self.cell.device))

    def images(self, split: Split, indices: Tensor) -> Tensor:
        images, _ = split.batch(indices, self.cell.recipe.normalise)
        return images.repeat(1, self.channels // self.data.channels, 1, 1)

    def first_batch(self) -> ImageBatch:
        return cast(ImageBatch, super().first_batch())


@dataclass(frozen=True)
class Classification(TaskSpec):
    measures = ("speed", "memory", "accuracy", "gradient_error")
    # Made in the command, it travels to each worker.
    token: str = field(default_factory=command_token, compare=False, repr=False)

    @classmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        tried(model_plugin, _check_model, choice["model"])
        source, label, native_size = planned_data(choice, tried)
        task = cls(with_full_path(choice["model"]), source)
        return task, {"data": label, "size": choice["size"] or native_size}

    def stored_size(self, cell: Cell) -> int:
        return cell.size

    def data(self, cell: Cell) -> Data:
        data = load_data(self.source, self.stored_size(cell), self.token)
        if cell.task:
            check_is_cifar_10(cell.task, cell.data, data)
        return replace(
            data,
            train=data.train.first_of_each_class(cell.per_class),
            validation=data.validation.first_of_each_class(cell.validation_per_class),
            test=data.test.first_of_each_class(cell.test_per_class),
        )

    def load(self, cell: Cell) -> ImageWorkload:
        return ImageWorkload(cell, self.data(cell), self.model)

    def digests(self, cell: Cell, loading: bool) -> Digests:
        wanted = self.source, self.stored_size(cell), self.token
        data = DataIdentity.of(load_data(*wanted)) if loading else identify_data(*wanted)
        code = code_digests(ENTRY_POINTS, self.source) if data_plugin(self.source) else {}
        model = self.model_digests(cell, data.channels, data.num_classes)
        return {"data": {"images": data.digest, **code}, **model}

    def model_digests(self, cell: Cell, channels: int, num_classes: int) -> Digests:
        if not is_plugin_model(self.model):
            return {}
        shape = {"num_classes": num_classes, "size": cell.size}
        taken = cache(partial(input_channels, self.model, channels=channels, **shape))
        return {
            "model": plugin_digests(
                "model", self.model, lambda: build_model(self.model, channels=taken(), **shape)
            )
        }

    def layer_names_model(self, cell: Cell) -> nn.Module:
        if is_plugin_model(self.model):  # it may fit no other data than its own
            return self.load(cell).model()
        return build_model(self.model, num_classes=10, channels=3, size=cell.size)

    @property
    def plugin(self) -> str | None:
        return model_plugin(self.model) or data_plugin(self.source)

    @property
    def is_built_in(self) -> bool:
        return self.source in NAMED and not self.plugin

    @property
    def preloads(self) -> bool:
        return not data_plugin(self.source)


def planned_data(choice: Mapping[str, Any], tried: Tried) -> tuple[str, str, int]:
    """Its source, its label and its own size."""
    source = DEFAULT_DATA if choice["data"] is None else choice["data"]
    label, size = tried(data_plugin, _label_and_size, source)
    return source, label, size


def _check_model(text: str) -> None:
    check_model_name(text)


def _label_and_size(source: str) -> tuple[str, int]:
    found = resolve_data(source)
    return found.label, found.native_size
