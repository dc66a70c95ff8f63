"""The methods of CompressSaved: one mechanism, and a choice of kernels to pack with."""

import warnings
from importlib import import_module

import torch
from torch import Tensor, nn

from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.kernels import cuda
from regrad.kernels.packing import Kernels, cpu
from regrad.methods.auto import Choice
from regrad.methods.fused_cpu import NOT_BUILT

_MODULES = {"saved_tensors": "stock", "fused_cpu": "cpu", "fused_cuda": "cuda"}


class Packing:
    """The kernels of one layer. `auto` chooses for each tensor, and `choice` tells the latest."""

    def __init__(self, name: str, layer: nn.Module, asked: str) -> None:
        self._name, self._asked = label(name), asked
        self.choice = Choice.by_name(asked)
        parameter = next(layer.parameters(), None)
        if parameter is not None or asked != "fused_cuda":  # else only a call tells the device
            self.choice = self._choose(torch.empty(0) if parameter is None else parameter)
        if self.choice.reason == NOT_BUILT:
            message = f"regrad goes on with stock ops, because {NOT_BUILT}: {cpu.build_error()}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def __call__(self, tensor: Tensor) -> Kernels:
        choice = self._choose(tensor)
        if tensor.is_floating_point():
            self.choice = choice
        return import_module(f"regrad.kernels.packing.{_MODULES[choice.method]}")

    def _choose(self, tensor: Tensor) -> Choice:
        if self._asked != "auto":
            if refusal := _refusal(self._asked, tensor):
                raise Unsupported(
                    f"{self._asked} cannot do CompressSaved on layer {self._name!r}: {refusal}. "
                    "Use saved_tensors"
                )
            return Choice.by_name(self._asked)
        # The Triton kernels have not been timed, so they must be asked for.
        if not (refusal := _refusal("fused_cpu", tensor)):
            return Choice("fused_cpu", "packs and unpacks in one pass each")
        return Choice("saved_tensors", NOT_BUILT if refusal.startswith(NOT_BUILT) else refusal)


def _refusal(method: str, tensor: Tensor) -> str | None:
    if method not in _MODULES:
        return "it does not change what backward reads"
    if method == "saved_tensors":
        return None
    if tensor.dtype == torch.float64:
        return "the kernels compute in float32, which cannot hold torch.float64"
    if method == "fused_cuda":
        return cuda.refusal(tensor.device, torch.float32)
    if not tensor.is_cpu:
        return f"the layer is on {tensor.device}, not on the CPU"
    error = cpu.build_error()
    return f"{NOT_BUILT}: {error}" if error else None
