"""The forms in which a reference gets its tensors."""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Operands(Enum):
    EXACT = auto()  # float64
    MAGNITUDES = auto()  # their absolute values, which give each result's sum of magnitudes
    STOCK = auto()  # as the model has them, which shows what torch itself gets wrong

    def __call__(self, tensor: Tensor) -> Tensor:
        if self is Operands.MAGNITUDES and tensor.is_floating_point():
            return widened(tensor).abs()
        return self.cast(tensor).clone()

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor if self is Operands.STOCK else widened(tensor)

    def ops(self) -> AbstractContextManager[object]:
        """CUDA's fused attention has no float64, and the user may have switched the other off."""
        if self is Operands.STOCK or torch.backends.cuda.math_sdp_enabled():
            return nullcontext()
        return sdpa_kernel(SDPBackend.MATH)


def widened(tensor: Tensor) -> Tensor:
    """In float64 if it holds floats, and on the CPU if its device has no float64."""
    if not has_float64(tensor.device):
        tensor = tensor.cpu()
    if not tensor.is_floating_point():
        return tensor
    if has_odd_strides(tensor):
        return tensor.double().clone(memory_format=_CHANNELS_LAST[tensor.dim()])
    return tensor.double()


def has_odd_strides(tensor: Tensor) -> bool:
    """Channels-last but for the stride of a dimension of size 1, which batch norm misreads."""
    layout = _CHANNELS_LAST.get(tensor.dim())
    if layout is None or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_contiguous() or not tensor.is_contiguous(memory_format=layout):
        return False
    return (
        tensor.stride() != torch.empty(tensor.shape, device="meta", memory_format=layout).stride()
    )


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # from MPS, and from some Intel GPUs
        return False
    return True
