"""Keeping what the caller holds as it is, while their loss runs on copies of their model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from regrad_bench.errors import UserError
from regrad_bench.plugins.seeding import random_state_kept
from regrad_bench.tasks.workload import Workload


@contextmanager
def left_alone(original: nn.Module, workload: Workload) -> Iterator[None]:
    """Try a dense step. After the block, the random state and all gradients are as before."""
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(workload.cell.device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _try_step(original, workload, stack)
        yield


def _try_step(original: nn.Module, workload: Workload, undo: ExitStack) -> None:
    model = workload.model()
    with _buffers_kept(original):  # a loss that ignores its argument runs the original
        loss = workload.first_batch().loss_of(model)
    leaves = _leaves(loss)
    if leaves & set(original.parameters()):
        raise UserError(
            "loss(model, batch) uses the original model, itself or through a hook or a closure. "
            "It must use only its argument, a copy."
        )
    for tensor in leaves - set(model.parameters()):  # such as a learned temperature
        undo.callback(setattr, tensor, "grad", tensor.grad)
        tensor.grad = None
    if loss.requires_grad:
        loss.backward()  # the graph does not show what is inside a reentrant checkpoint
    if all(each.grad is None for each in model.parameters()):
        raise UserError("loss(model, batch) gives no gradient to the model that it is handed.")


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Only those that change are written to, since a graph of the caller's may hold the rest."""
    kept = [(x, x.detach().clone()) for x in model.buffers() if x.layout == torch.strided]
    try:
        yield
    finally:
        for buffer, before in kept:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def _leaves(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
