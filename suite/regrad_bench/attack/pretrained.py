"""Pretrained classifiers, by their name on the Hugging Face Hub or from a folder."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize, resize

from regrad_bench.errors import UserError
from regrad_bench.paths import typed_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HOW_TO_GET = (
    "Name an image classifier on huggingface.co, or a folder made by "
    "`hf download NAME --local-dir FOLDER`."
)


class Pretrained(nn.Module):
    """Maps images on the scale 0 to 1 to logits."""

    def __init__(self, network: Any, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.network, self.mean, self.std = network, mean, std
        self.num_classes: int = network.config.num_labels
        self.fixed_size: int | None = getattr(network.config, "image_size", None)  # as a ViT has

    def forward(self, images: Tensor) -> Tensor:
        if self.fixed_size:
            images = resize(images, [self.fixed_size] * 2)
        return self.network(pixel_values=normalize(images, self.mean, self.std)).logits


def pretrained_label(source: str) -> str:
    """What a record calls the model: never a path."""
    path = typed_path(source)
    if path.is_dir():
        return path.resolve().name
    if path.exists() or not _HUB_NAME.fullmatch(source):
        raise UserError(f"{source} is neither a folder nor a model's name. {_HOW_TO_GET}")
    return source


def load_pretrained(source: str, device: str, dtype: str) -> Pretrained:
    """Frozen and in eval mode. Only safetensors weights are read, and no code comes with them."""
    location = str(typed_path(source))
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            location, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(
            location, trust_remote_code=False
        )
    except ImportError as error:
        raise UserError(
            f"Pretrained models need transformers and timm: pip install 'regrad[papers]'. {error}"
        ) from error
    except Exception as error:  # the hub, the file system and safetensors each have their own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the pretrained model {source} ({cause}). {_HOW_TO_GET}"
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{source} has no weights for {missing[0]}, which would stay random.")
    timm = getattr(processor, "data_config", None)
    mean, std = (timm["mean"], timm["std"]) if timm else (processor.image_mean, processor.image_std)
    model = Pretrained(network, list(mean), list(std)).eval().requires_grad_(False)
    placement: Any = {"dtype": getattr(torch, dtype), "memory_format": torch.channels_last}
    return model.to(device, **placement)
