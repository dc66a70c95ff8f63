"""Short digests. They tell a change, and need not stand up to a forger."""

from collections.abc import Iterable
from hashlib import file_digest, sha256
from pathlib import Path

import torch
from torch import Tensor

LENGTH = 16  # hexadecimal digits


def of_values(values: Iterable[object]) -> str:
    return sha256(ascii(list(values)).encode()).hexdigest()[:LENGTH]


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, sha256).hexdigest()[:LENGTH]


def of_tensor(tensor: Tensor) -> str:
    """Whatever its device and its memory layout."""
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = torch.empty(plain.shape, dtype=plain.dtype, device="cpu").copy_(plain).view(-1)
    content = sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    return of_values([tuple(plain.shape), str(plain.dtype), content])
