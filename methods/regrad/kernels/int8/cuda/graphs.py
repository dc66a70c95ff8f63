"""New rounding at each replay of a CUDA graph, which has its seeds built in.

A captured kernel adds a count to its seed, and the graph moves that count on. Drawing from the
GPU's generator instead would shift dropout between a checkpoint's two passes.
"""

import torch
from torch import Tensor

from regrad.errors import Unsupported
from regrad.kernels.cuda import is_capturing

# A zero for eager launches, so that a warm-up compiles the kernels that are captured, and a count.
_COUNTS: dict[torch.device, tuple[Tensor, Tensor]] = {}


def replay_count(device: torch.device) -> Tensor:
    """Call before each launch that rounds. It is zero unless a graph is being captured."""
    capturing = is_capturing(device)
    if device not in _COUNTS:
        if capturing:  # each replay would clear a count that was made now
            raise Unsupported("Int8 needs one warm-up step before a CUDA graph is captured")
        with torch.inference_mode(False):
            zero = torch.zeros(1, dtype=torch.int32, device=device)
            _COUNTS[device] = zero, zero.clone()
    zero, count = _COUNTS[device]
    return count.add_(1) if capturing else zero
