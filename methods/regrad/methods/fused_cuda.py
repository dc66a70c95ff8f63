"""The name of the GPU kernels, which this release does not have."""

from torch import Tensor

from regrad.errors import Unsupported
from regrad.methods.base import Call, Job, Method

_ABSENT = "this release has no GPU kernels"


class FusedCuda(Method):
    def refusal(self, job: Job) -> str | None:
        return _ABSENT

    def run(self, call: Call) -> Tensor:
        raise Unsupported(_ABSENT)
