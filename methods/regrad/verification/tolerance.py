"""How close a gradient must be to its reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# A half-precision result is rounded once, to 2⁻⁸ or 2⁻¹¹ of its size; back ends add a few more.
_BY_DTYPE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TF32 = 2e-3
# Terms count as cancelling when their sum is below this share of the sum of their magnitudes.
_CANCELLING = 0.1
# Every dtype sums in at least float32, so none may be off by more than this share of the latter.
_OF_MAGNITUDES = 1e-5


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """The largest relative L2 error that passes."""
    tf32 = device.type == "cuda" and (
        torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32
    )
    return _TF32 if tf32 and dtype == torch.float32 else _BY_DTYPE[dtype]


def relative_error(
    found: Tensor | None,
    wanted: Tensor | None,
    limit: float,
    magnitudes: Callable[[], Tensor | None],
) -> float:
    """‖found − wanted‖ over ‖wanted‖ or, where terms cancel, over ‖the sum of their magnitudes‖.

    A missing gradient and anything that is not finite give inf.
    """
    if found is None or wanted is None:
        return 0.0 if found is wanted else math.inf
    distance, size = (
        float((found.to_dense().double() - wanted.to_dense()).norm()),
        float(wanted.norm()),
    )
    if not math.isfinite(distance):
        return math.inf
    if distance > limit * size and (terms := magnitudes()) is not None:
        total = float(terms.norm())
        if size < _CANCELLING * total:
            size = max(size, total * min(1, _OF_MAGNITUDES / limit))
    return distance / size if size else math.inf if distance else 0.0
