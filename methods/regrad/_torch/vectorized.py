"""Backward passes that run on a batch of gradients at once."""

import torch
from torch import Tensor


def is_vectorized(grad: Tensor) -> bool:
    """As under `jacobian(vectorize=True)`, `is_grads_batched=True` and `torch.func.vmap`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad)
