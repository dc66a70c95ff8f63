"""`Int8` by the Triton kernels."""

import math
from importlib import import_module
from typing import Any

from torch import Tensor

from regrad.errors import Unsupported
from regrad.kernels import cuda
from regrad.methods.base import Call, Job
from regrad.methods.int8 import Int8Function


def _kernels() -> Any:
    return import_module("regrad.kernels.int8.cuda")  # imports Triton


class _Unshared:
    """The same kernels, equal to no others, so that the call takes no earlier call's codes of x.

    Those may have been made outside a CUDA graph, whose replays would then never see a new x.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(_kernels(), name)


class Int8Cuda(Int8Function):
    def refusal(self, job: Job) -> str | None:
        if refusal := super().refusal(job):
            return refusal
        if math.prod(getattr(job.layer, "kernel_size", ())) > 1:
            return "the kernels take Linear layers and 1×1 convolutions, and no larger filter"
        return cuda.refusal(job.device, job.dtype)

    def run(self, call: Call) -> Tensor:
        method, capturing = Int8Function(), _kernels().graphs.is_capturing(call.input.device)
        method.kernels = _Unshared() if capturing else _kernels()
        try:
            return method.run(call)
        except ValueError as error:  # the kernels know tensors, but no layer's name
            raise Unsupported(f"layer {call.name!r}: {error}. Use method='function'") from error
