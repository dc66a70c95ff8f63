"""Who is calling, read from the Python stack."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from torch import nn
from torch.nn.utils import parametrize

_MODULE = nn.Module.__module__
_MODULE_CALL = nn.Module._call_impl.__code__
_CALLS = ("_call_impl", "call_own_forward")
_PASSING_ON = ("regrad._torch.", "regrad.runtime.borrowing.lending", "torch._dynamo.")
_NOT_READERS = ("regrad.", "torch._dynamo.", "torch.nn.utils.parametrize")


class PassToken:
    """It lives as long as one call. To hold the frame itself would keep its tensors alive."""


def outermost_module_call() -> PassToken | None:
    """`model.forward(x)` counts as one too."""
    frames = [f for f in _callers() if f.f_code is _MODULE_CALL or f.f_code.co_name == "forward"]
    calls = (f for f in reversed(frames) if isinstance(f.f_locals.get("self"), nn.Module))
    outermost = next(calls, None)
    return outermost and _token_of(outermost)


def read_as_attribute(getter: str) -> bool:
    """Whether a tensor is being fetched as `module.name`, by code that may compute with it.

    `getter` is the function behind that attribute: `__getattr__` for a parameter, and
    `get_parametrized` for a parametrised tensor.
    """
    for frame in _callers():
        module = _module_of(frame)
        if frame.f_code.co_name == getter:
            return frame.f_back is not None and not _module_of(frame.f_back).startswith(
                _NOT_READERS
            )
        on_the_way = getter == "get_parametrized" and module in (_MODULE, parametrize.__name__)
        if not (on_the_way or module.startswith(_PASSING_ON)):
            break
    return False


def pass_outside(layer: nn.Module, holds_tensor: Callable[[object], bool]) -> PassToken | None:
    """The forward pass that the running code is in, unless it is inside a call of `layer`.

    A module's method that is given a tensor counts as a pass too, as `training_step` must.
    """
    frames = []
    for frame in _callers():
        code = frame.f_code
        if code.co_name in _CALLS and frame.f_locals.get("self") is layer:
            return None
        if code.co_name in _CALLS or code.co_varnames[:1] == ("self",):
            frames.append(frame)
    outermost = next((f for f in reversed(frames) if _is_pass(f, holds_tensor)), None)
    return outermost and _token_of(outermost)


def called_by_fx() -> bool:
    """Whether the first caller outside regrad is the tracer of `torch.fx`."""
    outside = (name for name in map(_module_of, _callers()) if not name.startswith("regrad."))
    return next(outside, "") == "torch.fx._symbolic_trace"


def module_that_called_the_op(handing_on: str) -> str:
    """From inside a mode, past torch's own functions and the package `handing_on`."""
    for frame in _callers():
        name, module = frame.f_code.co_name, _module_of(frame)
        in_torch = module.startswith("torch.") and not module.startswith("torch.nn.modules.")
        skipped = name == "__torch_function__" or module.startswith((handing_on, __name__))
        # Attention's function is the model's code, whoever runs it.
        if name == "multi_head_attention_forward" or not (in_torch or skipped):
            return module
    return ""


def _is_pass(frame: FrameType, holds_tensor: Callable[[object], bool]) -> bool:
    if frame.f_code.co_name in _CALLS:
        return not isinstance(frame.f_locals.get("self"), parametrize.ParametrizationList)
    if _module_of(frame).startswith(("regrad.", _MODULE)):
        return False
    given, code = frame.f_locals, frame.f_code
    if not isinstance(given.get("self"), nn.Module) or code.co_name == "__init__":
        return False
    names, *starred = inspect.getargs(code)
    arguments = [given.get(name) for name in (*names, *starred) if name]
    return code.co_name == "forward" or holds_tensor(arguments)


def _token_of(frame: FrameType) -> PassToken:
    return frame.f_locals.setdefault("_regrad_call", PassToken())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
