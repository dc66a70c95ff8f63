"""Keeping code out of `torch.compile`, without importing it: that takes seconds."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

R = TypeVar("R")

never_compiled = torch._disable_dynamo  # a decorator that imports the compiler at the first call


def compiler_is_loaded() -> bool:
    """If not, nothing can have been compiled."""
    return "torch._dynamo" in sys.modules


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler may skip a frame, yet trace what that calls."""
    return torch.compiler.disable(function) if compiler_is_loaded() else function


def at_trace_time(function: Callable[[], R]) -> Callable[[], R]:
    """`torch.compile` runs it while tracing, and takes its result for a constant.

    It takes no argument, since torch 2.9 would want that to be a constant too.
    """
    disabled = cache(lambda: torch.compiler.disable(lambda: function()))

    def run() -> R:
        return (disabled() if compiler_is_loaded() else function)()

    vars(run)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does
    return run


def is_tracing() -> bool:
    """Whether `torch.export`, `torch.jit.trace` or `torch.fx` is recording a graph."""
    if torch.compiler.is_compiling():
        return _is_exporting()
    return torch.jit.is_tracing() or nn.Module.__call__.__code__.co_name == "module_call_wrapper"


# Traced by torch 2.9, the call itself is true under `torch.compile` too.
_is_exporting = at_trace_time(torch.compiler.is_exporting)
