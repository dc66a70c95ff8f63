"""Methods with one fault each, which `verify` and the harness must catch."""

from dataclasses import replace

from regrad.methods.function import Function


class FlippedFilter(Function):
    def backward(self, call, grad, needs):
        return super().backward(replace(call, weight=call.weight.flip(-1)), grad, needs)


class OneEntryTooMany(Function):
    def backward(self, call, grad, needs):
        k = call.rule.count(call.rule.candidates(grad.shape))
        greedy = replace(call.rule, keep=None, k=k + 1)
        return super().backward(replace(call, rule=greedy), grad, needs)


class LostBiasGradient(Function):
    def backward(self, call, grad, needs):
        return super().backward(call, grad, needs)._replace(bias=None)


class OneNan(Function):
    def backward(self, call, grad, needs):
        found = super().backward(call, grad, needs)
        found.weight[(0,) * found.weight.dim()] = float("nan")
        return found


class RuleIgnored(Function):
    def run(self, call):
        return call.op.forward(call.input, call.weight, call.bias)


FAULTS = {
    "flipped_filter": FlippedFilter(),
    "one_entry_too_many": OneEntryTooMany(),
    "lost_bias_gradient": LostBiasGradient(),
    "one_nan": OneNan(),
    "rule_ignored": RuleIgnored(),
}


class TapIgnored(Function):
    def hook_gradient(self, tensor, change, kept):
        return tensor.view_as(tensor)


class TapAppliedTwice(Function):
    def hook_gradient(self, tensor, change, kept):
        return super().hook_gradient(super().hook_gradient(tensor, change, kept), change, kept)


class TapOffBefore(Function):
    def hook_gradient(self, tensor, change, kept):
        return super().hook_gradient(tensor, lambda grad, x: change(1.01 * grad, x), kept)


class TapOffAfter(Function):
    def hook_gradient(self, tensor, change, kept):
        return super().hook_gradient(tensor, lambda grad, x: 1.01 * change(grad, x), kept)


class TapKeepsAnotherInput(Function):
    def hook_gradient(self, tensor, change, kept):
        return super().hook_gradient(tensor, change, kept if kept is None else kept.flip(0))


# For Mask, Transform and a user's own rule.
TAP_FAULTS = {
    "tap_ignored": TapIgnored(),
    "tap_applied_twice": TapAppliedTwice(),
    "tap_off_before": TapOffBefore(),
    "tap_off_after": TapOffAfter(),
    "tap_keeps_another_input": TapKeepsAnotherInput(),
}
