"""`ctx.call`: a call's place among those of its layer since the last backward pass."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from regrad._torch.autograd import in_backward


@dataclass
class PendingCalls:
    """The calls of a layer that wait for a backward pass. It dies with their graphs."""

    calls: int = 0
    over: bool = False

    def end(self) -> None:
        self.over = True


class CallCounter:
    def __init__(self) -> None:
        self._current: Callable[[], PendingCalls | None] = lambda: None

    def count(self) -> tuple[PendingCalls, int | None]:
        if in_backward():  # checkpointing is repeating an earlier call
            return PendingCalls(), None
        current = self._current()
        if current is None or current.over:
            self._current = weakref.ref(current := PendingCalls())
        current.calls += 1
        return current, current.calls - 1
