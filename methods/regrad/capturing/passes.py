"""Calling back when the backward pass that is running has ended."""

from collections.abc import Callable

import torch


@torch._disable_dynamo
def after_backward(callback: Callable[[], None]) -> None:
    """Call it after the outermost pass, once DistributedDataParallel has averaged."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    @torch._disable_dynamo
    def at_end() -> None:
        node = torch._C._current_autograd_node()
        if node is None:
            queue(callback)  # behind those that were queued in the meantime
            return

        def after_node(*_: object) -> None:  # such as a reentrant checkpoint's, which ran this pass
            handle.remove()
            after_backward(callback)

        handle = node.register_hook(after_node)

    queue(at_end)
