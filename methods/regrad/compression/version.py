"""Autograd's check for in-place changes, which saved-tensor hooks switch off."""

from torch import Tensor


def check_version(layer: str, tensor: Tensor, saved_at: int) -> None:
    if tensor._version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor saved in layer {layer!r} is at version {tensor._version}; "
            f"expected version {saved_at} instead"
        )
