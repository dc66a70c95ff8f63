"""torchvision's classifiers, fitted to the data's channels and image size."""

from typing import Any

import torch
import torchvision
from torch import nn

SMALL_IMAGE = 64  # px; up to here a strided stem would throw most of the image away


def zoo_names() -> list[str]:
    return torchvision.models.list_models(module=torchvision.models)


def build_zoo_model(name: str, *, num_classes: int, channels: int, size: int) -> nn.Module:
    small = size <= SMALL_IMAGE
    if small and name.startswith("vgg"):
        model = _vgg_with_small_head(name, num_classes)
    else:
        model = torchvision.models.get_model(name, num_classes=num_classes, **_options(name, size))
    # A ViT's first convolution cuts the patches that its position embedding counts.
    _fit_stem(model, channels, unstride=small and not name.startswith("vit_"))
    return model


def _options(name: str, size: int) -> dict[str, Any]:
    by_family: dict[str, dict[str, Any]] = {
        "googlenet": {"aux_logits": False, "init_weights": True},
        "inception": {"aux_logits": False, "init_weights": True},
        "maxvit": {"input_size": (size, size)},
        "vit": {"image_size": size},
    }
    return by_family.get(name.partition("_")[0], {})


def _vgg_with_small_head(name: str, num_classes: int) -> nn.Module:
    # On the meta device, the 120 million weights of the discarded head cost nothing.
    with torch.device("meta"):
        model = torchvision.models.get_model(name, init_weights=False)
    return _with_small_head(model.features.to_empty(device=torch.get_default_device()), num_classes)


def _with_small_head(features: nn.Sequential, num_classes: int) -> nn.Module:
    with torch.device("meta"):
        model = torchvision.models.VGG(features, init_weights=False)
    for layer in features:
        if isinstance(layer, nn.Conv2d):  # initialised as torchvision does
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.get_parameter("bias"))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    width = [layer for layer in features if isinstance(layer, nn.Conv2d)][-1].out_channels
    model.avgpool = nn.AdaptiveAvgPool2d(1)
    model.classifier = nn.Linear(width, num_classes)
    return model


def vgg11_bn_half(*, num_classes: int, channels: int, size: int) -> nn.Module:
    """VGG-11 with batch norm at half its width, and the head for small images."""
    widths = [w if w == "M" else w // 2 for w in torchvision.models.vgg.cfgs["A"]]
    model = _with_small_head(
        torchvision.models.vgg.make_layers(widths, batch_norm=True), num_classes
    )
    _fit_stem(model, channels, unstride=False)
    return model


def _fit_stem(model: nn.Module, channels: int, *, unstride: bool) -> None:
    """Give the first convolution `channels` inputs. `unstride` also keeps its resolution."""
    name = _names_of(model, nn.Conv2d)[0]
    old: Any = model.get_submodule(name)
    unstride = unstride and old.stride != (1, 1)
    if not unstride and old.in_channels == channels:
        return
    kernel, stride, padding = (3, 1, 1) if unstride else (old.kernel_size, old.stride, old.padding)
    new = nn.Conv2d(channels, old.out_channels, kernel, stride, padding, bias=old.bias is not None)
    model.set_submodule(name, new)
    # In every family with a strided first convolution, the first max-pool is the stem's.
    if unstride and (pools := _names_of(model, nn.MaxPool2d)):
        model.set_submodule(pools[0], nn.Identity())


def _names_of(model: nn.Module, kind: type[nn.Module]) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, kind)]
