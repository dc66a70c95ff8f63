"""Which checkpointed regions the running code is in, and whether it is being recomputed.

torch has no call for this, so it is read from the Python stack.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

from torch.autograd.function import BackwardCFunction

from regrad.compression.hooks import outer_hooks

_CHECKPOINT = "torch.utils.checkpoint"


class Region(NamedTuple):
    """Backward repeats a region by calling `getattr(owner, attribute)`."""

    owner: Any
    attribute: str

    @property
    def reentrant(self) -> bool:
        return isinstance(self.owner, BackwardCFunction)


class Position(NamedTuple):
    regions: list[Region]  # those that are in their first forward pass, innermost first
    repeated_by: Any  # the node of the reentrant checkpoint that is recomputing, or None
    discarded: bool  # in a non-reentrant recomputation, whose graph gets no gradient


def position() -> Position:
    regions: list[Region] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_varnames[:1] == ("ctx",):
            # Other libraries' reentrant checkpoints copy torch's, down to these names.
            ctx = frame.f_locals.get("ctx")
            if isinstance(ctx, BackwardCFunction) and hasattr(ctx, "run_function"):
                if code.co_name == "backward":
                    return Position(regions, ctx, discarded=False)
                if code.co_name == "forward":
                    regions.append(Region(ctx, "run_function"))
        elif frame.f_globals.get("__name__") == _CHECKPOINT:
            if code.co_name == "recompute_fn":
                return Position(regions, None, discarded=True)
            paused = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if paused and hasattr(owner := paused.f_locals.get("new_frame"), "recompute_fn"):
                regions.append(Region(owner, "recompute_fn"))
        frame = frame.f_back
    return Position(regions, None, discarded=False)


def dropping_hook() -> object | None:
    """The hook by which a non-reentrant checkpoint is dropping saved tensors, if one is."""
    hooks = outer_hooks()
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return hooks[0] if name.startswith("_checkpoint_hook.") else None
