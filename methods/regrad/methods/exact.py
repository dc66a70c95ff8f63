"""The stock layer, which `auto` runs where `Int8` would save no time."""

from torch import Tensor

from regrad.methods.base import Call, Job, Method
from regrad.rules import Int8


class Exact(Method):
    def refusal(self, job: Job) -> str | None:
        if any(isinstance(rule, Int8) for rule in job.rules):
            return None
        return "it is the stock layer, and stands in for Int8 alone"

    def run(self, call: Call) -> Tensor:
        return call.op.forward(call.input, call.weight, call.bias)
