"""Tracers and compilers, which would record a layer without its rule."""

import sys
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from regrad.errors import Unsupported
from regrad.core.layers import label

T = TypeVar("T")


def at_trace_time(function: Callable[[T], None]) -> Callable[[T], None]:
    """`torch.compile` runs it while tracing, and compiles nothing of it."""
    disabled = cache(lambda: torch.compiler.disable(function))

    def run(argument: T) -> None:
        # Importing the compiler takes seconds, and without it nothing is compiled.
        (disabled() if "torch._dynamo" in sys.modules else function)(argument)

    vars(run)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does
    return run


def refuse_tracing(name: str, *, always: bool = False) -> None:
    by_others = torch.compiler.is_exporting() or torch.jit.is_tracing()
    if always or by_others or (not torch.compiler.is_compiling() and _fx_is_tracing()):
        raise Unsupported(
            f"layer {label(name)!r} has a rule, which an exported or traced graph cannot hold. "
            "Remove or pause the rule first"
        )


def _fx_is_tracing() -> bool:
    return nn.Module.__call__.__code__.co_name == "module_call_wrapper"
