"""Hooks around the stock backward pass. They reach any layer and save no work."""

from torch import Tensor, nn

from regrad.core.layers import as_batch, label
from regrad.core.ops import Needs, sum_by_channel
from regrad.core.tensors import alias
from regrad.errors import Unsupported
from regrad.methods.base import (
    Call,
    Job,
    Method,
    Observer,
    blank,
    masked,
    refuse_second_order,
    select,
)
from regrad.methods.gradient_hooks import Change, before_backward, hook_on_alias
from regrad.rules.base import GradientRule


class Hooks(Method):
    def refusal(self, job: Job) -> str | None:
        if job.around and getattr(job.layer, "sparse", False) is True:
            return "a hook needs a view of the weight, and a view takes no sparse gradient"
        rule = job.gradient_rule
        if rule is None or job.stock:
            return None
        has_bias = any("bias" in name for name, _ in job.layer.named_parameters())
        if rule.separate_weight_grad or (rule.exact_bias_grad and has_bias):
            return "only a stock Linear layer or convolution lets each gradient have its own dL/dy"
        return None

    def hook_gradient(self, tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
        return hook_on_alias(tensor, change, kept)

    def run(self, call: Call) -> Tensor:
        # The hooks hold no tensor of the forward pass but the weight, so backward frees the rest.
        name, op, rule, observer = call.name, call.op, call.rule, call.observer
        x, weight, bias, mask = call.input, call.weight, call.bias, call.weight_mask
        redone: dict[str, Tensor | None] = {}

        # An alias has no other user, so a hook on it replaces the gradient of this call alone.
        two_picks = bool(rule and rule.separate_weight_grad)
        redo_input = (mask is not None or two_picks) and x.requires_grad
        if redo_input:
            x = alias(x)
            before_backward(x, lambda _: redone.pop("input"))
        redo_bias = bool(rule and rule.exact_bias_grad and bias is not None and bias.requires_grad)
        if bias is not None and redo_bias:
            bias = alias(bias)
            before_backward(bias, lambda _: redone.pop("bias"))
        pruned = masked(weight.detach(), mask) if redo_input else None
        input_shape = x.shape

        def change(grad: Tensor) -> Tensor:
            if redo_bias:
                redone["bias"] = sum_by_channel(grad)
            for_input = for_weight = grad
            if rule and grad.numel():
                selection = select(rule, grad, observer)
                for_weight = selection.weight.of(grad)
                for_input = selection.input.of(grad) if two_picks else for_weight
            if pruned is not None:
                refuse_second_order(name, "a second backward pass in a hook")
                unread = blank(grad, input_shape)
                redone["input"] = op.backward(for_input, unread, pruned, Needs(input=True)).input
            return for_weight

        output = op.forward(x, weight, bias)
        before_backward(output, change)
        return output


def hook_output(
    name: str,
    layer: nn.Module,
    output: object,
    rule: GradientRule,
    observer: Observer | None,
    in_place: bool,
) -> Tensor:
    """Apply the rule to the gradient of any module's output, which may be its changed input."""
    if not isinstance(output, Tensor) or output.dim() == 0:
        returned = "a scalar" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise Unsupported(
            f"layer {label(name)!r} returns {returned}; a rule on dL/dy needs one batch"
        )
    if not output.requires_grad or not output.numel():
        return output

    def change(grad: Tensor) -> Tensor:
        batch = as_batch(layer, grad)
        return select(rule, batch, observer).input.of(batch).reshape(grad.shape)

    # The output may be a view, whose hooks an in-place op bypasses, or have other users.
    output = output if in_place else output.clone()
    before_backward(output, change)
    return output
