"""Code that runs around the steps of every optimizer.

torch fires its hooks around each `step` of a class that called `Optimizer.__init__`, and so also in
the middle of a subclass's or a wrapper's step. It fires none for a wrapper such as Lookahead, which
goes on to write the weights. Here a step is the outermost call, whoever's it is.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from functools import wraps
from traceback import walk_stack
from types import FrameType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from regrad.errors import Unsupported

# The methods in which a wrapper writes weights: timm's Lookahead has a second one.
_WRITERS = ("step", "sync_lookahead")
_TORCHS_STEP = Optimizer.profile_hook_step(print).__code__


class StepObserver:
    """Sees every step from `attach` to `remove`. It is held weakly, and so keeps no model alive."""

    def before_writes(self, optimizers: list[Any]) -> Callable[[], None] | None:
        """These may now write their parameters. What is returned runs once they have."""
        return None

    def after_step(self, stepped: list[Any]) -> None:
        """`stepped` leaves out wrappers, which may skip a step, as to accumulate gradients."""

    def attach(self) -> None:
        _observers[self] = None
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_torchs_step))
            _hooks.append(register_optimizer_step_post_hook(_after_torchs_step))

    def remove(self) -> None:
        _observers.pop(self, None)
        # Within a step, torch may be iterating over its hooks.
        while _hooks and not _observers and _outermost_step(sys._getframe()) is None:
            _hooks.pop().remove()
            _current.step = None


class AfterSteps(StepObserver):
    """Calls `callback` after each step of one optimizer, or of those that it wraps."""

    def __init__(self, optimizer: Optimizer, callback: Callable[[], None]) -> None:
        self._optimizers, self._callback = WeakSet(_with_wrapped(optimizer)), callback
        watch(optimizer)
        self.attach()

    def after_step(self, stepped: list[Any]) -> None:
        if any(optimizer in self._optimizers for optimizer in stepped):
            self._callback()


def check_optimizer(caller: str, optimizer: object) -> None:
    if not _is_optimizer(optimizer):
        raise TypeError(
            f"{caller} takes a torch.optim.Optimizer or a wrapper of one, not "
            f"{type(optimizer).__name__}"
        )


def watch(optimizer: Any) -> None:
    """Make the steps of a wrapper known. One that nobody names is found during its first step."""
    if _fires_hooks(optimizer) or not hasattr(optimizer, "__dict__"):
        return
    for name in _WRITERS:
        method = getattr(optimizer, name) if hasattr(type(optimizer), name) else None
        if method is not None and not hasattr(method, "_watched_by_regrad"):
            # On the instance, since an LR scheduler keeps the class's function as it found it.
            vars(optimizer)[name] = MethodType(_as_a_step(method), optimizer)


class _Step:
    def __init__(self) -> None:
        self.stepped: list[Any] = []
        self._writers: list[Any] = []
        self._endings: list[Callable[[], None]] = []

    def enter(self, optimizer: Any) -> None:
        known = {id(p) for each in self._writers for p in parameters_of(each)}
        if any(id(p) not in known for p in parameters_of(optimizer)):
            self.end_writes()
            self._writers.append(optimizer)
            self.begin_writes()

    def begin_writes(self) -> None:
        endings = [observer.before_writes(self._writers) for observer in list(_observers)]
        self._endings = [ending for ending in endings if ending]

    def end_writes(self) -> None:
        while self._endings:
            self._endings.pop()()


class _Current(threading.local):
    step: _Step | None = None


_observers: WeakKeyDictionary[StepObserver, None] = WeakKeyDictionary()
_hooks: list[RemovableHandle] = []
_current = _Current()


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _enter(frame: FrameType, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Begin or join a step. Returns the arguments to go on with."""
    outermost = _outermost_step(frame) or frame
    if outermost is frame or _current.step is None:
        _current.step = _Step()  # one that raised is forgotten
    if _is_unwatched(outermost):
        wrapper = outermost.f_locals["self"]
        if not isinstance(sys.getprofile(), _AtReturn | None):
            _current.step = None
            raise Unsupported(
                f"under a profiler, the end of the first step of {type(wrapper).__name__} cannot "
                "be seen. Give the wrapper to handle.hold or handle.schedule first"
            )
        watch(wrapper)
        _current.step.enter(wrapper)
    _current.step.enter(optimizer)
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": _outside_the_step(kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]) and not isinstance(args[1], nn.Module):
        args = (args[0], _outside_the_step(args[1]), *args[2:])
    return args, kwargs


def _leave(frame: FrameType, optimizer: Any, stepped: bool) -> None:
    if _current.step is None:
        return
    if stepped:
        _current.step.stepped.append(optimizer)
    outermost = _outermost_step(frame) or frame
    if outermost is frame:
        _finish()
    elif _is_unwatched(outermost) and sys.getprofile() is None:
        sys.setprofile(_AtReturn(outermost))


def _finish() -> None:
    step, _current.step = _current.step, None
    if step is not None:
        step.end_writes()
        for observer in list(_observers):
            observer.after_step(step.stepped)


def _before_torchs_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if _observers:
        return _enter(sys._getframe(1), optimizer, args, kwargs)
    _current.step = None
    return None


def _after_torchs_step(optimizer: Optimizer, *_: object) -> None:
    if _observers:
        _leave(sys._getframe(1), optimizer, stepped=True)


def _as_a_step(method: Any) -> Callable[..., Any]:
    # Unbound where it can be, so that a copy of the wrapper steps itself.
    function = getattr(method, "__func__", lambda _, *args, **kwargs: method(*args, **kwargs))

    @wraps(getattr(method, "__func__", method))
    def watched_step(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        if not _observers:
            return function(*args, **kwargs)
        args, kwargs = _enter(sys._getframe(), optimizer, args, kwargs)
        result = function(*args, **kwargs)
        alone = method.__name__ == "step" and not _wrapped_by(optimizer)
        _leave(sys._getframe(), optimizer, stepped=alone)
        return result

    vars(watched_step)["_watched_by_regrad"] = True
    return watched_step


def _outside_the_step(closure: Callable[..., Any]) -> Callable[..., Any]:
    """A closure is the user's code: it sees the step's effects so far, and its writes stay."""

    @wraps(closure)
    def users_closure(*args: Any, **kwargs: Any) -> Any:
        step, _current.step = _current.step, None
        if step is None:
            return closure(*args, **kwargs)
        step.end_writes()
        result = closure(*args, **kwargs)
        _current.step = step
        step.begin_writes()
        return result

    return users_closure


_WATCHED_STEP = _as_a_step(print).__code__
_CLOSURE = _outside_the_step(print).__code__


class _AtReturn:
    """A profile function, the one way to see the return of a call that is already running."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if frame is self._frame and event == "return":
            sys.setprofile(None)
            _finish()


def _outermost_step(start: FrameType) -> FrameType | None:
    found = None
    for frame, _ in walk_stack(start):
        code = frame.f_code
        if code is _CLOSURE:
            break
        named = code.co_name == "step" and _is_optimizer(frame.f_locals.get("self"))
        if named or code is _TORCHS_STEP or code is _WATCHED_STEP:
            found = frame
    return found


def _is_unwatched(frame: FrameType) -> bool:
    return frame.f_code.co_name == "step"


def _is_optimizer(candidate: object) -> bool:
    return hasattr(type(candidate), "step") and hasattr(candidate, "param_groups")


def _fires_hooks(optimizer: Any) -> bool:
    return hasattr(type(optimizer).step, "hooked")


def _wrapped_by(optimizer: Any) -> list[Any]:
    values = getattr(optimizer, "__dict__", {}).values()
    members = (each for v in values for each in (v if isinstance(v, list | tuple) else [v]))
    return [each for each in members if each is not optimizer and _is_optimizer(each)]


def _with_wrapped(optimizer: Any) -> list[Any]:
    found = [optimizer]
    for each in found:
        found += [inner for inner in _wrapped_by(each) if inner not in found]
    return found
