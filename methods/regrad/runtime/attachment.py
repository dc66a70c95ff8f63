"""The rules on one layer, and the way from its call to them."""

from collections.abc import Callable
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.autograd import in_function_forward
from regrad._torch.checkpointing import dropping_hook
from regrad._torch.compiler import at_trace_time
from regrad.core.copies import WITHOUT_RULES
from regrad.core.layers import InProjection, host_of, is_stock
from regrad.methods.auto import Choice
from regrad.runtime.borrowing.borrowed import without_loans
from regrad.runtime.kind import BlockKind, Group, Request
from regrad.runtime.lender import Lender
from regrad.runtime.patch import Patch
from regrad.runtime.plan import IN_EVAL_MODE, NO_RULES, Rules
from regrad.runtime.recomputation import Pins, may_be_repeated
from regrad.runtime.runner import Runner
from regrad.runtime.tracing import refuse_tracing
from regrad.runtime.wrapper import Wrapper, call_own_forward

# The kinds whose blocks the running code is in, and whether each began in a Function's forward.
_INSIDE: ContextVar[tuple[tuple[object, bool], ...]] = ContextVar("inside", default=())


class Attachment:
    """A layer has one, whatever the number of handles. Its calls come through a wrapper of
    `forward`, and uses of its weight by a parent through a lender.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.name = layer, ""
        self.requests: dict[object, Request] = {}
        self.called = self.ran = False  # ever, and in the current pass of the model
        self.runner, self.lender = Runner(layer), Lender(self)
        self._host, self._key = host_of(layer)[0], _key(layer)
        self._wrapper = Wrapper(layer, self._call)
        self.rules = NO_RULES
        self._pins: Pins[Rules] = Pins(NO_RULES, on_release=self._wire)
        self._waiting: list[Callable[[], None]] = []
        # While tracing, since a checkpoint in a compiled graph may have no side effect.
        self._note_traced_call = at_trace_time(self._note_call)
        self._run_waiting = at_trace_time(lambda: [check() for check in list(self._waiting)])

    @staticmethod
    def of(layer: nn.Module) -> "Attachment":
        """The layer's attachment, or a new one that changes nothing until it gets a request."""
        patch = Patch.find(host_of(layer)[0])
        found = patch and patch.attachments.get(_key(layer))
        return found if isinstance(found, Attachment) else Attachment(layer)

    def check(self, owner: object, request: Request) -> Choice | None:
        """The method that the layer's plan would get with this request; raises if there is none."""
        plan = Rules.of([*(self._own_requests() | {owner: request}).values()]).plan
        on_block = isinstance(request.group.kind, BlockKind)
        return None if on_block or plan is None else plan.choice_for(self.layer, self._stock)

    def set(self, owner: object, request: Request, choice: Choice | None = None) -> None:
        if owner is not request.group and not request.inside_block:
            self.requests = self._own_requests()
        self.requests[owner] = request
        self.runner.choice = choice or self.runner.choice
        self._replan()

    def drop(self, owner: object) -> None:
        del self.requests[owner]
        self._replan()

    def before_next_call(self, check: Callable[[], None]) -> Callable[[], None]:
        """Run `check` at each call, until the returned function is called."""
        self._waiting.append(check)
        self._wire()

        def end() -> None:
            self._waiting.remove(check)
            self._wire()

        return end

    def repair(self) -> None:
        self._wrapper.repair()
        self.lender.repair()

    @property
    def changes_forward(self) -> bool:
        return bool(self.rules.plan and self.rules.plan.changes_forward)

    @property
    def choice(self) -> Choice | None:
        """The latest call's method, unless the layer's present mode needs none."""
        is_off = self.rules.plan and self.rules.plan.is_off_in_eval(self._host)
        return IN_EVAL_MODE if is_off else self.runner.choice

    def carried(self) -> list["CarriedRule"]:
        return [
            CarriedRule(request.group, request.name, request.method, self._key)
            for request in self.requests.values()
            if request.rule.changes_forward and not request.paused
        ]

    def replicate(self, replica: nn.Module) -> None:
        twin = Attachment(InProjection(replica, self._key) if self._key else replica)
        twin.requests = dict(self.requests)
        twin._replan()
        self.called = True

    def may_act(self) -> bool:
        """Whether a call made now could meet a rule, or be repeated under one."""
        return torch.is_grad_enabled() or bool(self.rules.no_grad_plan) or may_be_repeated()

    def rules_for_call(self) -> Rules:
        """A call that checkpointing repeats gets the rules that it had the first time."""
        if not (self.rules.blocks or may_be_repeated()):
            return self.rules
        rules = self._pins.recall(self.rules)
        # A checkpoint hides what runs in it from the block around it.
        if rules.blocks and (inside := _INSIDE.get()) and not dropping_hook():
            covered = {kind for kind, began in inside if began == in_function_forward()}
            own = [(k, r) for k, r in rules.blocks if not (r.inside_block and k in covered)]
            rules = replace(rules, blocks=tuple(own))
        if self.rules is NO_RULES and rules is NO_RULES:
            return rules
        return self._pins.pin(rules, Rules.snapshot)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._waiting:
            self._run_waiting()
        rules = self.rules
        if rules.plan or rules.blocks:
            refuse_tracing(self.name)
        if not torch.compiler.is_compiling():
            return self._run(args, kwargs)
        self._note_traced_call()
        if not (rules.plan or rules.blocks):
            return self._forward(*args, **kwargs)
        plan = None if rules.blocks or not self._stock else rules.plan
        if plan and self.runner.fits_a_graph(plan, self.layer, (args, kwargs)):
            return self.runner.run_in_graph(plan, self.layer, args[0])
        return torch.compiler.disable(self._run)(args, kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_own_forward(self.layer, self._wrapper.inner, *args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_call()
        rules = self.rules_for_call()
        if not rules.blocks:
            return self._run_plan(rules, args, kwargs)
        run = partial(self._run_plan, rules, args, kwargs)
        for kind, request in reversed(rules.blocks):
            run = partial(_run_block, kind, request, run)
        return run()

    def _run_plan(self, rules: Rules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (plan := rules.plan_now) is None:
            return self._forward(*args, **kwargs)
        if len(args) != 1 or type(args[0]) is not Tensor:
            args = without_loans(args)
        return self.runner.run(plan, self.layer, self._forward, self._stock, (args, kwargs))

    def _note_call(self) -> None:
        self.called = self.ran = True
        self._wrapper.note_call()

    @property
    def _stock(self) -> bool:
        return self._wrapper.inner is None and is_stock(self.layer)

    def _own_requests(self) -> dict[object, Request]:
        return {owner: each for owner, each in self.requests.items() if owner is not each.group}

    def _replan(self) -> None:
        active = [request for request in self.requests.values() if not request.paused]
        if active and self.rules is NO_RULES:
            self._pins.start()
        self.rules = Rules.of(active)
        if active:
            self.name = self.rules.name
        if (plan := self.rules.plan) and plan.method != "auto":  # a compiled call does not choose
            self.runner.choice = Choice.by_name(plan.method)
        self._wire()

    def _wire(self) -> None:
        """Put on the module what the rules need now, and take off the rest."""
        patch, rules = Patch.of(self._host), self.rules
        needed = bool(self.requests or self._waiting or self._pins)
        if needed:
            patch.attachments[self._key] = self
        self.lender.watch(bool(rules.plan or self._pins))
        if not self._key:  # a projection is never called
            if needed:
                self._wrapper.install()
            guarded = rules.plan or any(not request.inside_block for _, request in rules.blocks)
            self._wrapper.guard(self.name if guarded else None)
            if not needed:
                self._wrapper.uninstall()
        if not needed:
            patch.attachments.pop(self._key, None)
            patch.leave_if_empty()


@dataclass
class CarriedRule:
    """A rule that changes the forward pass, on its way to a copy. Saved models name this class."""

    group: Group
    name: str
    method: str
    projection: str  # which of an attention module's projections, or "" for the module itself

    def put_on(self, module: nn.Module) -> None:
        """It stays until a handle puts another rule there."""
        layer = InProjection(module, self.projection) if self.projection else module
        Attachment.of(layer).set(self.group, self.group.request(self.name, self.method))

    def __deepcopy__(self, memo: dict[Any, Any]) -> "CarriedRule | None":
        return None if WITHOUT_RULES in memo else replace(self, group=deepcopy(self.group, memo))


def _run_block(kind: BlockKind, request: Request, inner: Callable[[], Any]) -> Any:
    token = _INSIDE.set((*_INSIDE.get(), (kind, in_function_forward())))
    try:
        return kind.run(request, inner)
    finally:
        _INSIDE.reset(token)


def _key(layer: nn.Module) -> str:
    return layer.key if isinstance(layer, InProjection) else ""
