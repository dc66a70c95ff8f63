"""Pretrained image models from timm and transformers, with a new head."""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import resize

from regrad_bench.errors import UserError
from regrad_bench.models.hub import (
    WEIGHTS,
    checkpoint_files,
    loading_explained,
    pretrained_label,
    read_config,
)

SMALLEST_CROP = 0.875  # of a side, that checkpoints commonly keep
HEAD_STD = 0.02  # as transformers starts one


@dataclass(frozen=True)
class Checkpoint(ABC):
    """It travels to workers, which then need no network."""

    label: str
    files: tuple[Path, ...]  # the first is its configuration

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @cached_property
    def own_size(self) -> int:
        """The side of what its preprocessing gives."""
        with loading_explained(self.label):
            blank = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
            return self._resized_and_normalised(blank).shape[-1]

    def stored_size(self, size: int) -> int:
        """At its own size a checkpoint crops, and so needs a margin."""
        return math.ceil(size / SMALLEST_CROP) if size == self.own_size else size

    def preprocess(self, pixels: Tensor, size: int) -> Tensor:
        """From square uint8 images to its input. At another size than its own, none is cropped."""
        pixels = pixels.expand(-1, 3, -1, -1)
        if size == self.own_size:
            return self._resized_and_normalised(pixels)
        return self._normalised(resize(pixels, [size, size], InterpolationMode.BICUBIC))

    def build(self, num_classes: int, size: int) -> nn.Module:
        """In train mode, with a head drawn from the global generator. It gives logits."""
        with loading_explained(self.label):
            return self._build(num_classes, size).train()

    @abstractmethod
    def _build(self, num_classes: int, size: int) -> nn.Module: ...

    @abstractmethod
    def _resized_and_normalised(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def _normalised(self, pixels: Tensor) -> Tensor: ...


class TimmCheckpoint(Checkpoint):
    @cached_property
    def _config(self) -> dict[str, Any]:
        config = read_config(self.files[0])
        return config.get("pretrained_cfg", config)

    @cached_property
    def _transform(self) -> Any:
        from timm.data import create_transform, resolve_data_config

        return create_transform(**resolve_data_config(pretrained_cfg=self._config))

    def _build(self, num_classes: int, size: int) -> nn.Module:
        import timm

        resized = self._config.get("fixed_input_size") and size != self.own_size
        options: dict[str, Any] = {"img_size": size} if resized else {}
        model: Any = timm.create_model(f"local-dir:{self.folder}", pretrained=True, **options)
        model.reset_classifier(num_classes)
        return model

    def _resized_and_normalised(self, pixels: Tensor) -> Tensor:
        for step in self._transform.transforms[:-2]:  # on bytes, as on an image file
            pixels = step(pixels)
        return self._normalised(pixels)

    def _normalised(self, pixels: Tensor) -> Tensor:
        return self._transform.transforms[-1](pixels / 255)


class TransformersCheckpoint(Checkpoint):
    @cached_property
    def _process(self) -> Any:
        processor = _transformers().AutoImageProcessor.from_pretrained(
            self.folder, trust_remote_code=False
        )
        return partial(processor, return_tensors="pt", input_data_format="channels_first")

    def _build(self, num_classes: int, size: int) -> nn.Module:
        model, loading = _transformers().AutoModelForImageClassification.from_pretrained(
            self.folder,
            num_labels=num_classes,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        unloaded = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
        if lacking := [key for key in unloaded if key.startswith(f"{model.base_model_prefix}.")]:
            raise UserError(
                f"{self.label} has no weights for {min(lacking)}, which would be random."
            )
        body = set(model.base_model.modules())
        for layer in model.modules():  # a head of the right width would have been loaded
            if isinstance(layer, nn.Linear) and layer not in body:
                nn.init.normal_(layer.weight, std=HEAD_STD)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        # Hooks leave the layers' names as the user knows them, which a wrapper would not.
        can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        if can_resize and size != getattr(model.config, "image_size", size):
            model.register_forward_pre_hook(_interpolating, with_kwargs=True)
        model.register_forward_hook(_logits)
        return model

    def _resized_and_normalised(self, pixels: Tensor) -> Tensor:
        return self._process(pixels).pixel_values

    def _normalised(self, pixels: Tensor) -> Tensor:
        return self._process(pixels, do_resize=False, do_center_crop=False).pixel_values


def open_checkpoint(source: str) -> Checkpoint:
    """Only safetensors weights are read, and no code comes with them."""
    label = pretrained_label(source)
    with loading_explained(source):
        files = tuple(checkpoint_files(source))
        is_timm = "architecture" in read_config(files[0])
    if is_timm and files[-1].name != WEIGHTS:  # timm would take any other file, even a pickle
        raise UserError(f"{label} is a timm model, and so needs all its weights in {WEIGHTS}.")
    return (TimmCheckpoint if is_timm else TransformersCheckpoint)(label, files)


def _transformers() -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the new head at each build
    return transformers


def _interpolating(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _logits(_: nn.Module, args: Any, output: Any) -> Tensor:
    return output.logits
