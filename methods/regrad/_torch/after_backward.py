"""Calling back when the backward pass that is running has ended."""

from collections.abc import Callable
from functools import partial

import torch
from torch.autograd import Variable


@torch._disable_dynamo
def after_backward(callback: Callable[[], None]) -> None:
    """Call it after the outermost pass, once DistributedDataParallel has averaged."""
    Variable._execution_engine.queue_callback(partial(_at_end, callback))


@torch._disable_dynamo
def _at_end(callback: Callable[[], None]) -> None:
    node = torch._C._current_autograd_node()
    if node is None:  # behind the callbacks that were queued in the meantime
        Variable._execution_engine.queue_callback(callback)
        return

    def after_node(*_: object) -> None:  # such as a reentrant checkpoint's, which ran this pass
        handle.remove()
        after_backward(callback)

    handle = node.register_hook(after_node)
