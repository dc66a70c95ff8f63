"""Seeds that follow `torch.manual_seed`, and leave dropout the numbers of a dense run.

They are hashes of the global generator's state, which checkpointing restores before it repeats a
forward pass. A count of our own would outlive `manual_seed`, and writing one into that state would
undo what another thread draws meanwhile.
"""

import hashlib
from random import Random

import torch

from regrad._torch.autograd import in_backward
from regrad._torch.checkpointing import position


class Seeds:
    def __init__(self) -> None:
        self._start: bytes | None = None  # the state in which the latest pass began
        self._called: set[str] = set()
        self._may_draw = True

    def for_call(self, layer: str) -> Random:
        state = _state()
        if not in_backward():  # no recomputation
            if self._start is None or layer in self._called:
                self._start, self._called = state, set()
            self._called.add(layer)
        return Random(hashlib.sha256(state + layer.encode()).digest())

    def move_on(self) -> None:
        """In backward: draw a number if nothing else has, so that the next pass rounds anew."""
        if self._start is None:
            return
        start, self._start = self._start, None
        # A backward pass inside a checkpoint runs twice, and dropout after it must not tell.
        self._may_draw &= not position().regions
        if self._may_draw and _state() == start:
            torch.rand((), device="cpu")


def _state() -> bytes:
    return bytes(torch.get_rng_state().tolist())
