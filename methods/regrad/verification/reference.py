"""A layer's gradients by float64 dense autograd, with the rule written out as explicit masks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from regrad.core.containers import tensors_in
from regrad.core.copies import call_on_copies
from regrad.core.layers import KnownMap, as_batch, bias_parameters, is_stock, is_transposed_linear
from regrad.core.linear_map import Caught, intercept
from regrad.rules.base import GradientRule, Pick, Rule, Selection, WeightRule
from regrad.verification.dense_call import reference_copies
from regrad.verification.operands import Operands
from regrad.verification.replay import OUTPUT, Results, wanted_tensors


@dataclass(frozen=True)
class Reference:
    """One call of a layer, with the choices that the method made in it."""

    layer: nn.Module
    inputs: Any
    grad: Tensor
    rule: Rule
    selection: Selection | None
    weight_rule: WeightRule | None
    weight_mask: Tensor | None

    def results(self, of: Operands) -> Results:
        layer, inputs = reference_copies(self.layer, self.inputs, of)
        output = as_batch(layer, self._output(layer, inputs, of))
        grad = as_batch(layer, of(self.grad))
        for_input, for_weight, for_bias = self._incoming(grad)
        found: Results = {OUTPUT: output.detach().view_as(self.grad)}
        biases = bias_parameters(layer)
        for name, tensor in wanted_tensors(layer, inputs).items():
            is_parameter = isinstance(tensor, nn.Parameter)
            dy = for_bias if tensor in biases else for_weight if is_parameter else for_input
            (found[name],) = torch.autograd.grad(
                output, tensor, dy, retain_graph=True, allow_unused=True
            )
        return found

    def _output(self, layer: nn.Module, inputs: Any, of: Operands) -> Tensor:
        if self.weight_rule is None:
            return call_on_copies(layer, inputs)
        if is_stock(layer) and (isinstance(layer, KnownMap) or is_transposed_linear(layer)):
            # Its weight is rearranged on the way to the op, so the whole layer stands for the op.
            def whole(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                constant = None if layer.bias is None else layer.bias.detach()  # type: ignore[operator]
                given = {"weight": weight, "bias": constant if bias is None else bias}
                return functional_call(layer, given, x)

            (x,) = tensors_in(inputs)
            return self._pruned(of, Caught(whole, x, layer.weight, layer.bias, {}))  # type: ignore[arg-type]
        with intercept(layer, partial(self._pruned, of)):
            return call_on_copies(layer, inputs)

    def _incoming(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The dL/dy for dL/dx, dL/dW and dL/db: the method's masks, with our own probabilities."""
        if not isinstance(self.rule, GradientRule) or self.selection is None:
            return grad, grad, grad
        picks = zip(self.selection, self.rule.probabilities(grad) or (None, None), strict=True)
        for_input, for_weight = (
            Pick(pick.mask.to(grad.device), p if p is None else p.where(p > 0, 1)).of(grad)
            for pick, p in picks
        )
        return for_input, for_weight, grad if self.rule.exact_bias_grad else for_weight

    def _pruned(self, of: Operands, caught: Caught) -> Tensor:
        def linear_map(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return caught.function(x, weight, bias, **caught.settings)

        pruned = caught.weight if self.weight_mask is None else caught.weight * of(self.weight_mask)
        if self.weight_rule and self.weight_rule.changes_forward:
            return linear_map(caught.input, pruned, caught.bias)
        # The second term is zero, and carries all of dL/dx.
        for_input = linear_map(caught.input, pruned.detach(), None)
        dense = linear_map(caught.input.detach(), caught.weight, caught.bias)
        return dense + (for_input - for_input.detach())
