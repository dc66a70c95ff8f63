"""`Int8` by the C++ kernel."""

import torch

from regrad.kernels.cpu import BuildError
from regrad.kernels.int8 import cpu
from regrad.methods.base import Job
from regrad.methods.fused_cpu import NOT_BUILT
from regrad.methods.int8 import Int8Function


class Int8Cpu(Int8Function):
    kernels = cpu

    def refusal(self, job: Job) -> str | None:
        if refusal := self.refusal_of_layer(job):
            return refusal
        isa = cpu.isa()
        return f"{NOT_BUILT}: {isa}" if isinstance(isa, BuildError) else None

    def refusal_of_layer(self, job: Job) -> str | None:
        """What can be said without building the kernel."""
        if refusal := super().refusal(job):
            return refusal
        if len(getattr(job.layer, "kernel_size", ())) > 2:
            return "the kernel takes no 3-D convolution"
        if job.device.type != "cpu":
            return f"the layer is on {job.device}, not on the CPU"
        if job.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return f"the kernel computes in float32, which cannot hold {job.dtype}"
        return None
