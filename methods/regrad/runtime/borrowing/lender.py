"""A layer's rules, for a parent that reads its weight in place of calling it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from regrad import lending
from regrad.runtime.borrowing.borrowed import Loan, Op, lend
from regrad.errors import Unsupported
from regrad.core.layers import host_of, label, own_parameter
from regrad.runtime.patch import Patch
from regrad.runtime.plan import Plan
from regrad._torch.compiler import refuse_tracing
from regrad.runtime.borrowing.uses import LinearUse, OtherUse, linear_use

if TYPE_CHECKING:
    from regrad.runtime.attachment import Attachment

# Sees each use before it runs: (its stand-in, its inputs, run(*inputs)) -> output.
Witness = Callable[[nn.Module, tuple[Tensor, ...], Callable[..., Any]], Any]

_CONTRACTIONS = {"einsum", "tensordot", "matmul", "__matmul__", "__rmatmul__", "bmm", "mm", "mv"}
_WITHOUT_BIAS = "_regrad_without_bias"


class Lender:
    def __init__(self, attachment: "Attachment") -> None:
        self._attachment = attachment
        self.host, self._attributes = host_of(attachment.layer)
        self._undo: list[Callable[[], None]] = []
        self._watched: type | None = None
        self.witness: Witness | None = None

    @property
    def name(self) -> str:
        return self._attachment.name

    def watch(self, on: bool) -> None:
        """Harmless to repeat. A new parametrisation shows as a new class."""
        if self._watched is (type(self.host) if on else None):
            return
        while self._undo:
            self._undo.pop()()
        self._watched = type(self.host) if on else None
        lenders = self._lenders()
        if on and getattr(self.host, "_is_replica", False):
            lending.watch_replica(self.host, lenders)
            self._watched = type(self.host)
        elif on and lenders.keys() & self.host._parameters.keys():
            self._undo.append(lending.watch(self.host, lenders))
        for attribute, lender in lenders.items() if on else ():
            if parametrize.is_parametrized(self.host, attribute):
                chain = self.host.get_submodule(f"parametrizations.{attribute}")
                hook = chain.register_forward_hook(partial(lending.after_parametrization, lender))
                self._undo.append(Patch.of(chain).add_hook(hook))

    def repair(self) -> None:
        if self._watched is not None:
            self.watch(True)

    def meet(self, op: Op, data: bool) -> Any:
        use, x = linear_use(op) or (None, None)
        if use is None and not data and not any(map(_lacks_bias, op.arguments[0])):
            return NotImplemented
        plan = self._attachment.rules_for_call().plan_now
        if plan is None:
            return op.run(op.roots)
        if use is not None and x is not None:
            return self._linear_map(plan, use, x)
        if op.name in ("add", "add_") and not op.arguments[1] and op.roots.keys() == {"bias"}:
            product, bias = sorted(op.arguments[0], key=lambda term: isinstance(term, Loan))
            if _lacks_bias(product) and bias.value.shape == product.shape[-1:]:
                # x @ W.T + b: dL/db must follow the rule too, so the two run again as one.
                owner, use, x, _ = vars(product).pop(_WITHOUT_BIAS)
                if owner is self:
                    output = self._linear_map(plan, use.with_bias(bias), x)
                    return product.copy_(output) if op.name == "add_" else output
        return self._other_use(plan, op)

    @property
    def _has_bias(self) -> bool:
        return own_parameter(self._attachment.layer, "bias") is not None

    def _lenders(self) -> dict[str, lending.Lend]:
        return {key: partial(self._lend, name) for name, key in self._attributes.items()}

    def _lend(self, name: str, parameter: Tensor) -> Tensor:
        attachment = self._attachment
        if not attachment.may_act():
            return parameter
        if not lending.in_anothers_pass(attachment.layer):
            return parameter
        refuse_tracing(self.name)
        return lend(self, name, parameter)

    def _linear_map(self, plan: Plan, use: LinearUse, x: Tensor) -> Tensor:
        if not any(rule.on == "bias_grad" for _, rule in plan.edits):
            use = use.with_bias_as_given()
        output = self._run(plan, use, True, (x,))
        if use.lacks_bias and self._has_bias:
            vars(output)[_WITHOUT_BIAS] = self, use, x, output._version
        return output

    def _other_use(self, plan: Plan, op: Op) -> Any:
        """Such an op is not the layer's output, so only rules on the parameters can reach it."""
        on_parameters, use = plan.on_parameters, OtherUse(op)
        is_product = op.name in _CONTRACTIONS and all(loan.rearranged for loan in op.loans)
        unreached = on_parameters is not plan and (is_product or not self._attachment.called)
        if unreached and (is_product or plan.changes_forward):
            self._refuse(op.name)
        if on_parameters is None:
            output = op.run(op.roots)
        else:
            output = self._run(on_parameters, use, False, use.inputs)
        if unreached and isinstance(output, Tensor) and output.grad_fn is not None:
            # The layer may yet be called in this pass. Then this was another user of its weight.
            name = op.name
            output.grad_fn.register_prehook(
                lambda _: None if self._attachment.called else self._refuse(name)
            )
        elif on_parameters is plan:
            self._attachment.called = True
        return output

    def _run(self, plan: Plan, use: nn.Module, stock: bool, inputs: tuple[Tensor, ...]) -> Any:
        attachment = self._attachment
        attachment.called |= stock

        def run(*given: Tensor) -> Any:
            return attachment.runner.run(plan, use, use.forward, stock, (given, {}))

        inputs = attachment.without_loans(inputs)
        return self.witness(use, inputs, run) if self.witness else run(*inputs)

    def _refuse(self, op: str) -> None:
        raise Unsupported(
            f"layer {label(self.name)!r}: its parent passes its parameter to {op} in place of "
            "calling it. The rule follows a weight into F.linear, x @ W.T and convolutions. Use "
            "one of those, or leave the layer out of layers="
        )


def _lacks_bias(term: object) -> bool:
    """Whether this is the untouched result of a linear map that was given no bias."""
    found = isinstance(term, Tensor) and vars(term).get(_WITHOUT_BIAS)
    return bool(found and found[-1] == term._version)  # type: ignore[attr-defined]
