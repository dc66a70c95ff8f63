"""Every choice of tile size. They follow from the hardware's limits, and are not tuned."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# A product's tile. Three stages of it take 96 KiB, so two programs share an H100's multiprocessor
# and one fits the smallest GPU that is supported.
SIDE, DEPTH_BYTES, STAGES = 128, 128, 3
SMALLEST = 16  # side of a tensor core's operand
STREAMED = 8192  # entries that a program takes at a time from a tensor that it only passes over
SHORTEST_SPLIT = 8  # tiles; less work than this does not pay for adding up the parts
_INTERPRETED_PROGRAMS = 4


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def fitted(size: int, largest: int, smallest: int = 1) -> int:
    """The power of two that covers `size`, within the limits."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


@cache
def resident_programs(device: torch.device) -> int:
    """How many programs it takes to fill the device."""
    if device.type != "cuda":
        return _INTERPRETED_PROGRAMS
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count


def splits(device: torch.device, programs: int, steps: int) -> int:
    """Into how many parts to cut a sum of `steps` tiles, which `programs` programs compute."""
    return max(1, min(resident_programs(device) // programs, steps // SHORTEST_SPLIT))


def product(
    like: Tensor, tf32: bool, rows: int, columns: int, depth: int, *, indirect: bool
) -> dict[str, Any]:
    """Launch settings for (rows × depth) @ (depth × columns), in tiles of (M × K) @ (K × N)."""
    on_tensor_cores = tf32 or like.dtype != torch.float32
    side = SIDE if on_tensor_cores else SIDE // 2
    deepest = DEPTH_BYTES // like.element_size()
    if depth < 4 * deepest:  # a short sum would be mostly padding
        deepest //= 2
    m, n = fitted(rows, side, SMALLEST), fitted(columns, side, SMALLEST)
    return {
        "PRECISION": "tf32" if tf32 and like.dtype == torch.float32 else "ieee",
        "M": m,
        "N": n,
        "K": fitted(depth, deepest, SMALLEST),
        "num_warps": 8 if m * n == side * side else 4,
        # Triton shares the stages out between a load of indices and the load that they steer.
        "num_stages": 2 * STAGES - 1 if indirect else STAGES,
    }
