"""The Triton kernels for NVIDIA GPUs. `ops` has their entry points; importing it imports Triton."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST = (8, 0)  # the first with tensor cores for all three


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    # The spellings that Triton takes. Asking Triton itself would import it for every CPU user.
    interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return f"the layer is on {device}, and the kernels need a CUDA GPU or TRITON_INTERPRET=1"
    if dtype not in _DTYPES:
        return f"the kernels accumulate in float32, which cannot hold {dtype}"
    if find_spec("triton") is None:
        return "the kernels need Triton, which is not installed (pip install triton)"
    if interpreted:
        return _refusal_of_interpreter(dtype)
    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST:
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return _missing_build_tool()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _missing_build_tool() -> str | None:
    """Triton builds a Python extension before its first launch, and looks for the tools so."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler: install {' or '.join(compilers)}, or set CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.exists():
        return f"Triton needs Python's headers, and there is no {header}; install python3-dev"
    return None


def _refusal_of_interpreter(dtype: torch.dtype) -> str | None:
    import triton

    if isinstance(triton.language.sum, triton.JITFunction):
        return "TRITON_INTERPRET was set after Triton was imported; set it before Python starts"
    if dtype == torch.bfloat16:
        return "Triton's interpreter multiplies bfloat16 matrices wrongly"
    return None
