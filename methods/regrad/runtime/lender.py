"""A layer's rules, for a parent that reads its weight in place of calling it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from regrad._torch.compiler import at_trace_time
from regrad._torch.stack import pass_outside
from regrad.core.attention import InProjection
from regrad.core.containers import tensors_by_path
from regrad.core.layers import host_of, label, own_parameter
from regrad.core.ops import SETTINGS
from regrad.errors import Unsupported
from regrad.runtime.borrowing import lending
from regrad.runtime.borrowing.borrowed import lend, without_loans
from regrad.runtime.borrowing.loans import BorrowedOp, Loan
from regrad.runtime.borrowing.uses import LinearUse, OtherUse, column_use, linear_use
from regrad.runtime.patch import Patch
from regrad.runtime.plan import Plan, Rules
from regrad.runtime.runner import Runner
from regrad.runtime.tracing import refuse_tracing

# Sees each use before it runs: (its stand-in, its inputs, run(*inputs)) -> output.
UseWitness = Callable[[nn.Module, tuple[Tensor, ...], Callable[..., Any]], Any]

_WITHOUT_BIAS = "_regrad_without_bias"


class RuledLayer(Protocol):
    layer: nn.Module
    name: str
    called: bool
    ran: bool
    rules: Rules
    runner: Runner

    def may_act(self) -> bool: ...

    def rules_for_call(self) -> Rules: ...


class Lender:
    def __init__(self, attachment: RuledLayer) -> None:
        self._attachment = attachment
        self.host, self._attributes = host_of(attachment.layer)
        self._undo: list[Callable[[], None]] = []
        self._watched: type | None = None
        self.witness: UseWitness | None = None
        self._always_lent = isinstance(
            attachment.layer, InProjection | NonDynamicallyQuantizableLinear
        )
        self._was_used = self._read_in_graph = False
        self._lost: tuple[str, Callable[[], object]] | None = None  # the op, and its pass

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
            self._undo.append(
                lending.watch(self.host, lenders, at_trace_time(self._stays_in_graph))
            )
        if on and self.host is not self._attachment.layer:  # it may have no parent to check it
            repair = at_trace_time(self.repair)
            hook = self.host.register_forward_pre_hook(lambda *_: repair())
            self._undo.append(Patch.of(self.host).add_hook(hook))
        for attribute, lender in lenders.items() if on else ():
            if parametrize.is_parametrized(self.host, attribute):
                chain = self.host.get_submodule(f"parametrizations.{attribute}")
                hook = chain.register_forward_hook(partial(lending.after_parametrization, lender))
                self._undo.append(Patch.of(chain).add_hook(hook))

    def repair(self) -> None:
        if self._watched is None or (self._watched is type(self.host) and not self._always_lent):
            return
        self.watch(True)
        hidden = self._attributes["weight"] in vars(self.host)
        if hidden and self._always_lent and not getattr(self.host, "_is_replica", False):
            raise Unsupported(
                f"layer {label(self.name)!r}: a hook sets its weight, as in torch.nn.utils.prune, "
                "and attention reads that out of the rule's sight. Use a parametrisation, or "
                "leave the layer out of layers="
            )

    def end_pass(self) -> None:
        """Raise if the weight went where the rule could not follow, and the layer never ran."""
        lost, self._lost = self._lost, None
        ran, self._attachment.ran = self._attachment.ran, False
        if lost and not ran and lost[1]():
            self._refuse(lost[0])
        if self._read_in_graph and not self._attachment.called:
            self._read_in_graph = False
            raise Unsupported(
                f"layer {label(self.name)!r}: a compiled graph reads its weight and never calls "
                "it. Use method='auto', or run one pass before compiling"
            )

    def lost_track(self, op: BorrowedOp, result: Any) -> None:
        plan = self._attachment.rules.plan_now
        if plan is None or not isinstance(result, Tensor) or not result.dim():
            return
        if plan.changes_forward or result.requires_grad:
            self._lost = op.name, op.loans[0].in_pass
        if result.grad_fn is not None:  # the model may have been entered without a call
            name = op.name
            result.grad_fn.register_prehook(
                lambda _: None if self._attachment.called else self._refuse(name)
            )

    def meet(self, op: BorrowedOp, data: bool) -> Any:
        found = linear_use(op) if data or op.function in SETTINGS else None
        columns = column_use(op) if data and not found else None
        use, x = found or columns or (None, None)
        if use is None and not data and not any(map(_lacks_bias, op.arguments[0])):
            return NotImplemented
        plan = self._attachment.rules_for_call().plan_now
        if plan is None:
            return op.run(op.roots)
        if use is not None and x is not None:
            output = self._linear_map(plan, use, x)
            return output.mT if columns else output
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

    def _stays_in_graph(self) -> bool:
        """A kernel asked for by name joins the graph, which `weight.dtype` must not break."""
        plan = self._attachment.rules.plan
        if not (plan and plan.fits_a_graph) or self._always_lent or self._was_used:
            return False
        self._read_in_graph = True
        return True

    def _lenders(self) -> dict[str, lending.Lend]:
        return {key: partial(self._lend, name) for name, key in self._attributes.items()}

    def _lend(self, name: str, parameter: Tensor) -> Tensor:
        attachment = self._attachment
        if not attachment.may_act():
            return parameter
        if (token := pass_outside(attachment.layer, _holds_tensor)) is None:
            return parameter
        refuse_tracing(self.name)
        return lend(self, name, parameter, token)

    def _linear_map(self, plan: Plan, use: LinearUse, x: Tensor) -> Tensor:
        if not any(getattr(rule, "on", None) == "bias_grad" for rule in plan.rules):
            use = use.with_bias_as_given()
        use.training = self.host.training
        output = self._run(plan, use, True, (x,))
        if use.lacks_bias and self._has_bias and not output.is_inference():  # it has no version
            vars(output)[_WITHOUT_BIAS] = self, use, x, output._version
        return output

    def _other_use(self, plan: Plan, op: BorrowedOp) -> Any:
        """Such an op is not the layer's output, so only rules on the parameters can reach it."""
        on_parameters, use = plan.on_parameters, OtherUse(op)
        is_product = op.is_product and all(loan.rearranged for loan in op.loans)
        never_rounded = plan.changes_forward and not self._attachment.called
        if on_parameters is not plan and (is_product or never_rounded):
            self._refuse(op.name)
        if on_parameters is None:
            output = op.run(op.roots)
        else:
            output = self._run(on_parameters, use, False, use.inputs)
        if on_parameters is plan:
            self._attachment.called = self._attachment.ran = True
        else:  # if the layer is called in this pass, this was another user of its weight
            self.lost_track(op, output)
        return output

    def _run(self, plan: Plan, use: nn.Module, stock: bool, inputs: tuple[Tensor, ...]) -> Any:
        attachment = self._attachment
        if stock:
            attachment.called = attachment.ran = self._was_used = True

        def run(*given: Tensor) -> Any:
            return attachment.runner.run(plan, use, use.forward, stock, (given, {}))

        inputs = without_loans(inputs)
        return self.witness(use, inputs, run) if self.witness else run(*inputs)

    def _refuse(self, op: str) -> None:
        raise Unsupported(
            f"layer {label(self.name)!r}: its parent passes its parameter to {op} in place of "
            "calling it. The rule follows a weight into F.linear, x @ W.T and convolutions. Use "
            "one of those, or leave the layer out of layers="
        )


def _holds_tensor(arguments: object) -> bool:
    return any(True for _ in tensors_by_path(arguments, ""))


def _lacks_bias(term: object) -> bool:
    """Whether this is the untouched result of a linear map that was given no bias."""
    found = isinstance(term, Tensor) and vars(term).get(_WITHOUT_BIAS)
    return bool(found and found[-1] == term._version)  # type: ignore[attr-defined]
