"""Hooks that run once for each step of an optimizer."""

import sys
from collections.abc import Callable
from traceback import walk_stack

from torch.optim import Optimizer


def once_a_step(hook: Callable[[Optimizer], None]) -> Callable[..., None]:
    """torch also fires the hooks around `super().step()`, in the middle of a subclass's step."""

    def outermost(optimizer: Optimizer, *_: object) -> None:
        caller = sys._getframe(1)  # torch's wrapper of `step`
        wrappers = (
            frame for frame, _ in walk_stack(caller.f_back) if frame.f_code is caller.f_code
        )
        if not any(frame.f_locals.get("self") is optimizer for frame in wrappers):
            hook(optimizer)

    return outermost
