"""Pretrained classifiers, by their name on the Hugging Face Hub or from a folder."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regrad_bench.core.hashing import of_file, of_tensor, of_values
from regrad_bench.core.paths import typed_path
from regrad_bench.errors import UserError
from regrad_bench.models.hub import CONFIG, PROCESSOR, loading_explained
from regrad_bench.papers.attack.preprocessing import Preprocessing, check_on_tensors, probe_image

_CONFIGURATIONS = (CONFIG, PROCESSOR)


class Pretrained(nn.Module):
    """Maps images on the scale 0 to 1 to logits."""

    def __init__(self, network: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        self.first_class = int(_starts_with_background(network.config))
        self.num_classes: int = network.config.num_labels - self.first_class

    def forward(self, images: Tensor) -> Tensor:
        return self.network(pixel_values=self.preprocessing(images)).logits[:, self.first_class :]


def load_pretrained(source: str, device: str, dtype: str) -> Pretrained:
    """Frozen and in eval mode. Only safetensors weights are read, and no code comes with them."""
    location = str(typed_path(source))
    with loading_explained(source):
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            location, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(
            location, trust_remote_code=False
        )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{source} has no weights for {missing[0]}, which would stay random.")
    network.eval().requires_grad_(False)
    try:
        model = Pretrained(network, _preprocessing(network, processor)).eval()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"An attack cannot use {source} with its {type(processor).__name__}: {cause}"
        ) from error
    placement: Any = {"dtype": getattr(torch, dtype), "memory_format": torch.channels_last}
    return model.to(device, **placement)


def _preprocessing(network: Any, processor: Any) -> Preprocessing:
    """Where timm says that a network takes any size, it takes the attack's, as in the papers."""
    check_on_tensors(processor)
    side = getattr(network.config, "image_size", None)
    timm = getattr(network.config, "pretrained_cfg", None)
    own = Preprocessing(processor, resizes=not timm or bool(timm.get("fixed_input_size")))
    try:
        network(pixel_values=own(probe_image()))
    except ValueError:
        if not isinstance(side, int):
            raise
        return Preprocessing(processor, resizes=False, side=side)  # it was saved with another size
    return own


def _starts_with_background(config: Any) -> bool:
    """TensorFlow's ImageNet models have a class before the 1,000, whose first is the tench."""
    if config.num_labels != 1001:
        return False
    first, second = (config.id2label[number].lower() for number in (0, 1))
    return first in ("background", "label_0") or second.startswith(("tench", "n01440764"))


def pretrained_digest(source: str) -> str:
    """As it is loaded, since a name on the hub stands for whatever was last uploaded."""
    tensors = load_pretrained(source, "cpu", "float32").state_dict().values()

    from transformers.utils import cached_file

    found = partial(cached_file, str(typed_path(source)), local_files_only=True)
    files = []
    for name in _CONFIGURATIONS:
        with suppress(OSError):  # timm keeps all in one file
            files.append(found(name))
    configurations = [of_file(Path(file)) for file in files if file]
    return of_values([*map(of_tensor, tensors), *configurations])
