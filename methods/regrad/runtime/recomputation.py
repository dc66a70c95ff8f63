"""Give a call that backward repeats the value that it had in the forward pass.

That covers torch's checkpoints and any `autograd.Function` that runs layers in both passes.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import current_thread, get_ident
from typing import Any, Generic, TypeVar

from regrad._torch.autograd import (
    backward_pass_id,
    in_backward,
    in_function_forward,
    next_node_number,
    outer_hooks,
    running_node,
)
from regrad._torch.checkpointing import WithoutCtx, position, repeated_region
from regrad.core.containers import tensors_in

T = TypeVar("T")


@dataclass
class _Pinned(Generic[T]):
    """The calls of one region, in order."""

    alive: weakref.ref[Any]
    values: list[T] = field(default_factory=list)
    task: int = -1
    recalled: int = 0


class Pins(Generic[T]):
    """True while a region that may yet be repeated is alive. `on_release` is told when none is."""

    def __init__(self, before_start: T, on_release: Callable[[], None]) -> None:
        self._before_start, self._on_release = before_start, on_release
        self._regions: dict[object, _Pinned[T]] = {}
        self._start = 0, 0

    def __bool__(self) -> bool:
        return bool(self._regions)

    def start(self) -> None:
        """The graphs that exist now were made with no value to pin."""
        self._start = get_ident(), next_node_number()

    def pin(self, value: T, freeze: Callable[[T], T]) -> T:
        regions = list(_open_regions()) if _may_be_in_region() else []
        if regions:
            value = freeze(value)
        for key, owner in regions:
            pinned = self._regions.get(key)
            if pinned is None or pinned.alive() is not owner:
                pinned = self._regions[key] = _Pinned(weakref.ref(owner, self._release))
            pinned.values.append(value)
        return value

    def recall(self, current: T) -> T:
        task = backward_pass_id()
        if task == -1 or (key := repeated_region()) is None:
            return current
        if (pinned := self._regions.get(key)) is None:
            thread, first = self._start
            node = running_node()
            comparable = node is not None and (thread == get_ident() or _on_device_thread())
            return self._before_start if comparable and node._sequence_nr() < first else current
        if pinned.task != task:
            pinned.task, pinned.recalled = task, 0
        pinned.recalled += 1
        return pinned.values[(pinned.recalled - 1) % len(pinned.values)]

    def _release(self, dead: weakref.ref[Any]) -> None:
        for key, pinned in list(self._regions.items()):
            if pinned.alive is dead:
                del self._regions[key]
        if not self._regions:
            self._on_release()


def may_be_repeated() -> bool:
    return _may_be_in_region() or in_backward()


def _may_be_in_region() -> bool:
    return outer_hooks() is not None or in_function_forward()


def _open_regions() -> Iterator[tuple[object, object]]:
    """For each region in its first pass: its key, and an object that lives as long as its graph."""
    for region in position().regions:
        if not isinstance(region, WithoutCtx):
            yield id(region), region
        elif inputs := tensors_in(region.variables):
            yield region.frame.f_code, inputs[0]  # it saves its input to run again


def _on_device_thread() -> bool:
    """An accelerator's backward pass runs on a thread that Python did not start."""
    return type(current_thread()).__name__ == "_DummyThread"
