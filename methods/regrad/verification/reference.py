"""A layer's gradients by float64 dense autograd, with the rule written out as explicit masks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regrad.intercept import Caught, intercept
from regrad.layers import as_batch
from regrad.rules.base import GradientRule, Pick, Rule, Selection, WeightRule
from regrad.verification.recording import call_on_copies, detached, independent_copy, tensors_in

OUTPUT = "the output"


def wanted_tensors(layer: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """The inputs and parameters that need a gradient, under the names that reports use."""
    arguments = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    named = {f"input {i}" if i else "input": tensor for i, tensor in enumerate(arguments)}
    named |= {name: p for name, p in layer.named_parameters() if p.requires_grad}
    return {f"the gradient of {name}": tensor for name, tensor in named.items()}


@dataclass(frozen=True)
class Reference:
    """One call of a layer, with the choices that the method made in it."""

    layer: nn.Module
    inputs: Any
    grad: Tensor
    rule: Rule
    selection: Selection | None
    weight_masks: list[Tensor | None]

    def results(self, of: Callable[[Tensor], Tensor] = torch.clone) -> dict[str, Tensor | None]:
        """The output and the gradients; with `of=torch.abs`, the same sums over magnitudes."""
        layer = independent_copy(self.layer).double()
        for parameter in layer.parameters():
            parameter.data = of(parameter.data)
        inputs = detached(self.inputs, lambda t: of(t.double()) if t.is_floating_point() else t)
        masks = iter(self.weight_masks)
        pruning = isinstance(self.rule, WeightRule)
        with intercept(layer, lambda c: self._pruned(c, next(masks))) if pruning else nullcontext():
            output = as_batch(layer, call_on_copies(layer, inputs))

        grad = as_batch(layer, of(self.grad.double()))
        for_input, for_weight, for_bias = self._incoming(grad)
        found: dict[str, Tensor | None] = {OUTPUT: output.detach().view_as(self.grad)}
        for name, tensor in wanted_tensors(layer, inputs).items():
            is_bias = "bias" in name
            is_parameter = isinstance(tensor, nn.Parameter)
            dy = for_bias if is_bias else for_weight if is_parameter else for_input
            (found[name],) = torch.autograd.grad(
                output, tensor, dy, retain_graph=True, allow_unused=True
            )
        return found

    def _incoming(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The dL/dy for dL/dx, dL/dW and dL/db: the method's masks, with our own probabilities."""
        if not isinstance(self.rule, GradientRule) or self.selection is None:
            return grad, grad, grad
        picks = zip(self.selection, self.rule.probabilities(grad) or (None, None), strict=True)
        for_input, for_weight = (
            Pick(pick.mask, p if p is None else p.where(p > 0, 1)).of(grad) for pick, p in picks
        )
        return for_input, for_weight, grad if self.rule.treats_bias_apart else for_weight

    def _pruned(self, caught: Caught, mask: Tensor | None) -> Tensor:
        def linear_map(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return caught.function(x, weight, bias, **caught.settings)

        assert isinstance(self.rule, WeightRule)
        pruned = caught.weight if mask is None else caught.weight * mask
        if self.rule.changes_forward:
            return linear_map(caught.input, pruned, caught.bias)
        # The second term is zero, and carries all of dL/dx.
        for_input = linear_map(caught.input, pruned.detach(), None)
        dense = linear_map(caught.input.detach(), caught.weight, caught.bias)
        return dense + (for_input - for_input.detach())
