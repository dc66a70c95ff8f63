"""The check of `Int8`: its codes are near and unbiased, and its products are float64's on them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.containers import tensors_in
from regrad.core.copies import call_on_copies, independent_copy, same_randomness
from regrad.core.layers import is_stock
from regrad.core.linear_map import Caught, intercept, stock_call
from regrad.core.ops import Needs, Op, as_op, without_autocast
from regrad.kernels.int8 import FLOOR, TOP, Rounded, stock
from regrad.kernels.int8.stock import Scaling, Scalings
from regrad.methods.int8 import Int8Record
from regrad.rules import Int8
from regrad.runtime.handle import Handle
from regrad.verification import bias
from regrad.verification.checks import checks_each_call
from regrad.verification.dense_call import reference_copies
from regrad.verification.operands import Operands, widened
from regrad.verification.recording import LayerCall, main_output
from regrad.verification.replay import (
    Results,
    Verdict,
    compare,
    need_input_gradients,
    replay,
    results_of,
    wanted_tensors,
)

_BIAS_TEST_ENTRIES = 2**12  # of each operand, or else two examples
_SLACK = 1 + 2**-13  # for float32's rounding, on the way to a code
_ARGUMENTS = "the input of map {}", "the weight of map {}", "dL/dy of map {}"


@dataclass(frozen=True)
class _Operand:
    name: str
    scaling: Scaling
    tensor: Tensor
    seed: int | None

    @cached_property
    def rounded(self) -> Rounded:
        return Rounded(*map(widened, self.scaling.quantize(self.tensor, self.seed)))

    @cached_property
    def values(self) -> Tensor:
        """What the codes stand for, in float64."""
        return self.scaling.dequantize(self.rounded, self.tensor.shape, torch.float64)

    @property
    def steps(self) -> Tensor:
        """The distance between two codes, at each entry."""
        ones = self.rounded._replace(codes=torch.ones_like(self.rounded.codes))
        return self.scaling.dequantize(ones, self.tensor.shape, torch.float64)


@checks_each_call(Int8)
def check_int8(handle: Handle, layer: nn.Module, call: LayerCall) -> Verdict:
    """Rounding jumps, so it starts from the method's operands, which are compared with float64."""
    need_input_gradients(call)
    before = independent_copy(layer)
    records: list[Int8Record] = []
    with same_randomness():
        found = replay(handle, layer, call, records.append)
    if call.method != "exact" and call.grad is not None and call.grad.numel() and not records:
        return Verdict(math.inf, "the method rounded nothing")
    operands: list[_Operand] = []

    def reference(of: Operands) -> Results:
        assert call.grad is not None
        copy, inputs = reference_copies(before, call.inputs, of)
        products = _Products(iter(records), of)
        if is_stock(copy):
            output = products(stock_call(copy, *tensors_in(inputs), copy.weight, copy.bias))  # type: ignore[call-arg, arg-type]
        else:
            with intercept(copy, products):
                output = main_output(call_on_copies(copy, inputs))  # type: ignore[assignment]
        operands[:] = products.operands
        return results_of(output, wanted_tensors(copy, inputs), of(call.grad)) | products.arguments

    for index, record in enumerate(records):
        given = zip(_ARGUMENTS, (record.input, record.weight, record.grad), strict=True)
        found |= {name.format(index): tensor for name, tensor in given if tensor is not None}
    verdict = compare(layer, call, found, reference)
    if verdict.problem:
        return verdict
    problems = chain(map(_rounding_problem, operands), map(_bfloat16_problem, records))
    return verdict._replace(problem=next(filter(None, problems), ""))


class _Products:
    """Stands for each linear map of a reference, and computes it from the rounded operands."""

    def __init__(self, records: Iterator[Int8Record], of: Operands) -> None:
        self.operands: list[_Operand] = []
        self.arguments: Results = {}
        self._records, self._of = enumerate(records), of

    def __call__(self, caught: Caught) -> Tensor:
        index, record = next(self._records, (0, None))
        if record is None:
            return caught.run()
        op, x, restore = as_op("", caught.settings, caught.input, caught.weight)
        output = self._output(record, op, x, caught.weight)
        if caught.bias is not None:
            output = output + caught.bias.view(-1, *[1] * (output.dim() - 2))
        input_name, weight_name, grad_name = (name.format(index) for name in _ARGUMENTS)
        self.arguments |= {input_name: x.detach(), weight_name: caught.weight.detach()}
        if output.requires_grad:
            output.register_hook(partial(self.arguments.__setitem__, grad_name))
        return restore(output).clone()

    def _output(self, record: Int8Record, op: Op, x: Tensor, weight: Tensor) -> Tensor:
        table = Scalings(x.shape, weight.shape, op)
        forward = x.detach(), weight.detach()
        if record.rounds_output:
            forward = (
                self._rounded("x", table.input_for_output, record.input, None),
                self._rounded("W", table.weight_for_output, record.weight, None),
            )
        output = op.forward(*forward, None)
        if record.grad is None or record.seeds is None:
            return output
        for_input = self._rounded("W", table.weight_for_input, record.weight, record.seeds.weight)
        for_weight = self._rounded("x", table.input_for_weight, record.input, record.seed)
        grads = [
            self._rounded("dL/dy", scaling, record.grad, record.seeds.grad)
            if tensor.requires_grad
            else None
            for tensor, scaling in ((x, table.grad_for_input), (weight, table.grad_for_weight))
        ]
        gradients = partial(_gradients, op, for_weight, for_input, grads)
        return _WithGradients.apply(output, x, weight, gradients)

    def _rounded(self, name: str, scaling: Scaling, tensor: Tensor, seed: int | None) -> Tensor:
        self.operands.append(operand := _Operand(name, scaling, tensor, seed))
        if self._of is Operands.STOCK:
            return operand.values.to(tensor)
        return operand.values.abs() if self._of is Operands.MAGNITUDES else operand.values


def _gradients(
    op: Op, x: Tensor, weight: Tensor, grads: list[Tensor | None]
) -> list[Tensor | None]:
    """Dense autograd's dL/dx and dL/dW, each from a dL/dy of its own."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with torch.enable_grad():
        output = op.forward(*leaves, None)
    return [
        None if grad is None else torch.autograd.grad(output, leaf, grad, retain_graph=True)[0]
        for leaf, grad in zip(leaves, grads, strict=True)
    ]


class _WithGradients(torch.autograd.Function):
    """An output whose two operands get the given gradients, whatever dL/dy comes."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, x: Tensor, weight: Tensor, gradients: Callable[[], object]
    ) -> Tensor:
        ctx.gradients = gradients
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients(), None


def _bfloat16_problem(record: Int8Record) -> str:
    """bfloat16's usual limit is wider than 8-bit rounding, so it would pass any codes at all."""
    if record.grad is None or record.seeds is None or record.grad.dtype != torch.bfloat16:
        return ""
    x, weight, grad = map(widened, (record.input, record.weight, record.grad))
    needs = Needs(*(product is not None for product in record.products))
    saved = stock.round_input(x, weight.shape, record.op, record.seed) if needs.weight else None
    with without_autocast(grad):
        dx, dw, _ = stock.backward(grad, saved, x.shape, weight, record.op, record.seeds, needs)
    for name, found, true, other in zip(
        ("dL/dx", "dL/dW"), record.products, (dx, dw), (weight, x), strict=True
    ):
        if found is not None and true is not None:
            # One rounding to bfloat16, of a float32 sum whose terms may cancel.
            allowed = 2**-8 * true.norm() + 1e-6 * grad.norm() * other.norm()
            if not (widened(found) - true).norm() <= allowed:
                return f"{name} is off by more than bfloat16's rounding of the product"
    return ""


def _rounding_problem(operand: _Operand) -> str:
    steps, peak = operand.steps, float(operand.tensor.abs().max())
    longest = max(2 * peak, FLOOR) / TOP  # a pair's sum may set the scale
    if not steps.max() <= _SLACK * longest:
        return f"the steps of {operand.name} are too long"
    allowed, words = (0.5, "half a step") if operand.seed is None else (1, "a step")
    errors = (operand.values - widened(operand.tensor)).abs_()
    if not (errors <= steps.mul_(_SLACK * allowed)).all():
        return f"{operand.name} was rounded by more than {words}"
    if operand.seed is not None and (score := _bias_score(operand)) > bias.LIMIT:
        return f"the rounding of {operand.name} is biased, by {score:.0f} standard errors"
    return ""


def _bias_score(operand: _Operand) -> float:
    """In standard errors, at worst, of Σ e, Σ sign·e and Σ e·e′, for errors counted in steps."""
    sample = operand.tensor[: max(2, _BIAS_TEST_ENTRIES // operand.tensor[0].numel())]
    if sample.dim() > 2:
        sample = sample.flatten(2)[..., : -(-_BIAS_TEST_ENTRIES // sample.shape[:2].numel())]
    exact, seeds = widened(sample), Random(0)
    steps, signs = replace(operand, tensor=sample).steps, exact.sign()
    rows, before = [], torch.zeros_like(exact)
    for _ in range(bias.DRAWS):
        drawn = replace(operand, tensor=sample, seed=seeds.getrandbits(31))
        errors = (drawn.values - exact) / steps
        rows.append([float(each.sum()) for each in (errors, errors * signs, errors * before)])
        before = errors
    return bias.standard_errors(rows)
