"""How far a treatment's gradient is from the dense one, in units of the noise between batches.

At 1, it adds as much variance as halving the batch would.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, median

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regrad_bench.errors import UserError
from regrad_bench.plugins.seeding import seed_python_and_numpy
from regrad_bench.records import GradientError
from regrad_bench.tasks.head import output_layer
from regrad_bench.tasks.workload import Attach, Batch, Workload

SIGN_DRAWS = 2
RULE_STEPS = 2  # a rule may alternate between two kinds of step

ByName = dict[str, Tensor]


def measure_gradient_error(workload: Workload, attach: Attach) -> GradientError:
    batch = workload.first_batch()
    model = _without_dropout(workload.model())
    dense = _gradients(workload, model, batch)
    variance = _mean([_squared_norms(each) for each in _with_signs(workload, model, batch)])
    model = _without_dropout(workload.model(attach))
    steps = (_gradients(workload, model, batch, draw) for draw in range(RULE_STEPS))
    added = _mean([_squared_distances(ours, dense) for ours in steps])
    if not all(map(math.isfinite, [*added.values(), *variance.values()])):
        raise UserError("The gradient is not finite.")
    ratios = [added[name] / each for name, each in variance.items() if each]
    if not ratios:
        raise UserError("The dense gradient is the same for every example, so it has no variance.")
    return GradientError(sum(added.values()) / sum(variance.values()), median(ratios))


def _without_dropout(model: nn.Module) -> nn.Module:
    """Its masks differ between layouts and dtypes, which is no error."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        own = vars(module)  # attention and recurrent layers hold a bare rate
        own.update({key: 0.0 for key in own if "dropout" in key and type(own[key]) is float})
    return model


def _gradients(workload: Workload, model: nn.Module, batch: Batch, draw: int = 0) -> ByName:
    """Of one step. The forward pass has the same random numbers and buffers at each call."""
    workload.seed_torch(seed := workload.cell.recipe.seeds[0])
    seed_python_and_numpy(seed)
    buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
    loss = batch.loss(batch.forward(model, *batch.inputs))
    workload.seed_torch(seed + 1 + draw)  # a random rule draws in the backward pass
    loss.backward()
    found = {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    for name, buffer in model.named_buffers():
        buffer.data = buffers.get(name, buffer.data)
    return found


def _with_signs(workload: Workload, model: nn.Module, batch: Batch) -> Iterator[ByName]:
    """Gradients with half of the examples negated. The mean cancels, and the noise stays."""
    signs, signed = _RandomSigns(), model
    for _ in range(SIGN_DRAWS):
        found = signs.during(signed, lambda: _gradients(workload, model, batch))
        # The model gives its loss or a term of it, or is called by its parts.
        if signed is model and (signs.passed_by or not signs.reached):
            signed = output_layer(model, lambda: _gradients(workload, model, batch)) or model
            found = signs.during(signed, lambda: _gradients(workload, model, batch))
        if not signs.reached:
            raise UserError(
                "The variance between batches needs an output for each example, from the model "
                "or from its last Linear layer or convolution."
            )
        yield found


class _RandomSigns:
    def __init__(self) -> None:
        self.reached, self.passed_by, self._draw = False, False, 0

    def during(self, module: nn.Module, step: Callable[[], ByName]) -> ByName:
        self._draw += 1
        with module.register_forward_hook(lambda _, x, y: tree_map_only(Tensor, self._hooked, y)):
            return step()

    def _hooked(self, output: Tensor) -> Tensor:
        if output.requires_grad:
            (output := output.clone()).register_hook(self._negated)
        return output

    def _negated(self, grad: Tensor) -> Tensor:
        if grad.shape in ((), (1,)):  # a sum over the examples
            self.passed_by = True
            return grad
        self.reached = True
        order = torch.randperm(len(grad), generator=torch.Generator().manual_seed(self._draw))
        return grad * (1 - 2 * (order % 2)).to(grad).view(-1, *[1] * (grad.ndim - 1))


def _squared_norms(grads: ByName) -> dict[str, float]:
    return {name: _squared_norm(grad) for name, grad in grads.items()}


def _squared_distances(ours: ByName, dense: ByName) -> dict[str, float]:
    """A gradient that is missing counts as zero."""
    return {name: _squared_norm(grad - ours.get(name, 0)) for name, grad in dense.items()}


def _squared_norm(tensor: Tensor) -> float:
    widened = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return float(torch.linalg.vector_norm(widened)) ** 2


def _mean(draws: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(draw[name] for draw in draws) for name in draws[0]}
