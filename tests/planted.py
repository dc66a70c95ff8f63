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
