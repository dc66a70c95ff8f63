"""The state of autograd's engine, which torch has no public calls for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from regrad._torch.compiler import never_compiled, uncompiled

# Older versions of torch, 2.9 among them, show what a hook packed only by unpacking it.
SHOWS_PACKED = hasattr(torch._C._autograd.SavedTensor, "data")

backward_pass_id = torch._C._current_graph_task_id  # -1 outside any
running_node = torch._C._current_autograd_node
next_node_number = torch.autograd._get_sequence_nr  # each thread counts on its own
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


def in_backward() -> bool:
    return backward_pass_id() != -1


def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, where forward-mode gradients are off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@never_compiled
def after_backward(callback: Callable[[], None]) -> None:
    """Call it after the outermost pass, once DistributedDataParallel has averaged."""
    at_end_of_pass(partial(_at_end, callback))


@never_compiled
def _at_end(callback: Callable[[], None]) -> None:
    if (node := running_node()) is None:
        at_end_of_pass(callback)  # behind those that were queued in the meantime
        return

    def after_node(*_: object) -> None:  # such as a reentrant checkpoint's, which ran this pass
        handle.remove()
        after_backward(callback)

    handle = node.register_hook(after_node)


def outer_hooks() -> Any:
    """The (pack, unpack) hooks in force, or None. Autograd calls only the innermost pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def own_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], rounds: bool = False
) -> Iterator[None]:
    """Marked as checkpointing marks its own, so that its selective cache passes them by."""
    marked = partial(uncompiled(pack))
    vars(marked).update(_checkpoint_internal=True, _user_hooks=outer_hooks(), rounds=rounds)
    try:
        with saved_tensors_hooks(marked, unpack):
            yield
    finally:
        del vars(marked)["_user_hooks"]  # the graph holds `marked`


def hooks_quantize() -> bool:
    """Whether the hooks in force are our own, and store activations in 8 bits or fewer."""
    hooks = outer_hooks()
    return bool(hooks) and getattr(hooks[0], "rounds", None) is True


def node_name(function: type[torch.autograd.Function]) -> str:
    """What `node.name()` gives for the nodes that the Function makes."""
    return function._backward_cls.__name__


def output_shapes(node: Any) -> list[torch.Size]:
    """Of the tensors that the node's forward op gave."""
    return [torch.Size(each.shape) for each in node._input_metadata]


def saved_argument(node: Any, name: str) -> Any:
    """An integer argument of the node's op, such as "dim", or a tuple of them. None if unsaved."""

    def signed(value: int) -> int:  # negative ones come back as unsigned
        return value - 2**64 if value >= 2**63 else value

    value = getattr(node, f"_saved_{name}", None)
    if isinstance(value, tuple):
        return tuple(map(signed, value))
    return value if value is None else signed(value)
