"""The checks of StraightThrough and Stop."""

from copy import copy

import torch
from torch import Tensor, nn

from regrad.core.copies import independent_copy, same_randomness
from regrad.rules import Stop, StraightThrough
from regrad.runtime.handle import Handle
from regrad.verification.checks import checks_each_call
from regrad.verification.dense_call import dense_call
from regrad.verification.operands import Operands
from regrad.verification.recording import LayerCall
from regrad.verification.replay import (
    OUTPUT,
    Results,
    Verdict,
    compare,
    need_input_gradients,
    replay,
    results_of,
)


@checks_each_call(StraightThrough)
def check_straight_through(handle: Handle, layer: nn.Module, call: LayerCall) -> Verdict:
    """`fn` jumps, so its values come from the replay; its arguments are compared with float64."""
    rule = handle.rule
    assert isinstance(rule, StraightThrough)
    need_input_gradients(call)
    before, watched = independent_copy(layer), copy(rule)
    seen: list[tuple[Tensor, Tensor]] = []

    def fn(tensor: Tensor) -> Tensor:
        with same_randomness():  # the reference draws nothing, and must meet the same dropout
            seen.append((tensor.detach().clone(), rule.fn(tensor)))
        return seen[-1][1]

    def reference(of: Operands) -> Results:
        arguments: Results = {}

        def visit(name: str, tensor: Tensor) -> None:
            if name != rule.on or not tensor.is_floating_point():
                return
            index = len(arguments)
            arguments[_argument(index)] = tensor.detach().clone()
            if index < len(seen):
                argument, value = seen[index]
                tensor.data = of(value)
                if rule.clip is not None and tensor.requires_grad:
                    clipped = of(argument.abs() > rule.clip)
                    tensor.register_hook(lambda grad: grad.masked_fill(clipped, 0))

        output, grad, wanted = dense_call(before, call, of, visit, spare_masks=True)
        visit("output", output)
        return results_of(output, wanted, grad) | arguments

    vars(watched)["fn"] = fn
    with same_randomness():
        found = replay(handle, layer, call, rule=watched)
    shown = seen[:1] if rule.on == "output" else seen  # only the main output is followed
    found |= {_argument(0): None} | {_argument(i): x for i, (x, _) in enumerate(shown)}
    return compare(layer, call, found, reference)


def _argument(index: int) -> str:
    return f"argument {index} of fn" if index else "the argument of fn"


@checks_each_call(Stop)
def check_stop(handle: Handle, layer: nn.Module, call: LayerCall) -> Verdict:
    """Dense gradients, but None for all that the stopped tensor is computed from."""
    rule = handle.rule
    assert isinstance(rule, Stop)
    need_input_gradients(call)
    before = independent_copy(layer)

    def reference(of: Operands) -> Results:
        stopped = [torch.zeros(())]

        def visit(name: str, tensor: Tensor) -> None:
            if name == rule.on:
                stopped.append(tensor.sum())

        output, grad, wanted = dense_call(before, call, of, visit)
        behind = results_of(sum(stopped[1:], stopped[0]), wanted, None)
        return {
            name: result if name == OUTPUT or behind[name] is None else None
            for name, result in results_of(output, wanted, grad).items()
        }

    with same_randomness():
        found = replay(handle, layer, call)
    return compare(layer, call, found, reference)
