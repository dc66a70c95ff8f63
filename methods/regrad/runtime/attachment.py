"""The rules on one layer, and the way from its call to them."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from regrad.runtime.borrowing.borrowed import Borrowed, settled
from regrad.compression.hooks import uncompiled
from regrad.errors import Unsupported
from regrad.core.layers import InProjection, host_of, is_stock, label
from regrad.runtime.borrowing.lender import Lender
from regrad.methods.auto import Choice
from regrad.runtime.patch import Patch
from regrad.runtime.plan import NO_RULES, Plan, Request, Rules
from regrad.runtime.recomputation import Pins, may_be_repeated
from regrad.runtime.runner import Runner
from regrad.runtime.saved_model import Carried
from regrad._torch.compiler import at_trace_time, refuse_tracing
from regrad.runtime.wrapper import Wrapper, call_own_forward

_IN_BLOCK = ContextVar("in_block", default=False)


class Attachment:
    """A layer has one, whatever the number of handles. Its calls come through a wrapper of
    `forward`, and uses of its weight by a parent through a lender.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.name = layer, ""
        self.requests: dict[object, Request] = {}
        self.called = False
        self.runner, self.lender = Runner(), Lender(self)
        self._host, self._key = host_of(layer)[0], _key(layer)
        self._wrapper = Wrapper(layer, self._call)
        self._rules = NO_RULES
        self._pins: Pins[Rules] = Pins(NO_RULES, on_release=self._wire)
        self._waiting: list[Callable[[], None]] = []

    @staticmethod
    def of(layer: nn.Module) -> "Attachment":
        """The layer's attachment, or a new one that changes nothing until it gets a request."""
        patch = Patch.find(host_of(layer)[0])
        found = patch and patch.guests.get(_key(layer))
        return found if isinstance(found, Attachment) else Attachment(layer)

    def check(self, owner: object, request: Request) -> Choice | None:
        """The method that the layer's plan would get with this request; raises if there is none."""
        requests = [*(self._own_requests() | {owner: request}).values()]
        if request.compressor:
            if sum(bool(each.compressor and not each.inside_block) for each in requests) > 1:
                raise Unsupported(
                    f"layer {label(request.name)!r} already has a CompressSaved; swap it with "
                    "handle.rule = ..."
                )
            return None
        plan = Plan([each for each in requests if not each.compressor])
        return plan.choice_for(self.layer, self._stock)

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
        return bool(self._rules.plan and self._rules.plan.changes_forward)

    def carried(self) -> list[Carried]:
        return [
            Carried(request.group, request.name, request.method, self._key)
            for request in self.requests.values()
            if request.rule.changes_forward and not request.paused
        ]

    @staticmethod
    def inherit(module: nn.Module, carried: Carried) -> None:
        """Put an original's rule on its copy, until a handle puts another there."""
        layer = InProjection(module, carried.projection) if carried.projection else module
        request = Request.of(carried.group, carried.name, carried.method)
        Attachment.of(layer).set(carried.group, request)

    def replicate(self, replica: nn.Module) -> None:
        twin = Attachment(InProjection(replica, self._key) if self._key else replica)
        twin.requests = dict(self.requests)
        twin._replan()
        self.called = True

    def may_act(self) -> bool:
        """Whether a call made now could meet a rule, or be repeated under one."""
        return torch.is_grad_enabled() or bool(self._rules.no_grad_plan) or may_be_repeated()

    def rules_for_call(self) -> Rules:
        """A call that checkpointing repeats gets the rules that it had the first time."""
        rules = self._pins.recall(self._rules)
        if rules.block and rules.block.inside_block and _IN_BLOCK.get():
            rules = replace(rules, block=None)
        if self._rules is NO_RULES and rules is NO_RULES:
            return rules
        return self._pins.pin(rules, Rules.snapshot)

    @staticmethod
    def without_loans(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(settled(x) if isinstance(x, Borrowed) else x for x in inputs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._waiting:
            _run_waiting(self)
        rules = self._rules
        if rules.plan or rules.block:
            refuse_tracing(self.name)
        if not torch.compiler.is_compiling():
            return self._run(args, kwargs)
        _note_traced_call(self)
        if not (rules.plan or rules.block):
            return self._forward(*args, **kwargs)
        plan = None if rules.block or not self._stock else rules.plan
        if plan and self.runner.fits_a_graph(plan, self.layer, (args, kwargs)):
            return self.runner.run_in_graph(plan, self.layer, args[0])
        return torch.compiler.disable(self._run)(args, kwargs)

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_own_forward(self.layer, self._wrapper.inner, *args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note_call()
        rules = self.rules_for_call()
        if not (rules.block and rules.block.compressor):
            return self._run_plan(rules, args, kwargs)
        token = _IN_BLOCK.set(True)
        try:
            run = uncompiled(rules.block.compressor.run)
            return run(rules.block.name, partial(self._run_plan, rules, args, kwargs))
        finally:
            _IN_BLOCK.reset(token)

    def _run_plan(self, rules: Rules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (plan := rules.plan_now) is None:
            return self._forward(*args, **kwargs)
        arguments = self.without_loans(args), kwargs
        return self.runner.run(plan, self.layer, self._forward, self._stock, arguments)

    def _note_call(self) -> None:
        self.called = True
        self._wrapper.note_call()

    @property
    def _stock(self) -> bool:
        return self._wrapper.inner is None and is_stock(self.layer)

    def _own_requests(self) -> dict[object, Request]:
        return {owner: each for owner, each in self.requests.items() if owner is not each.group}

    def _replan(self) -> None:
        active = [request for request in self.requests.values() if not request.paused]
        if active and self._rules is NO_RULES:
            self._pins.start()
        self._rules = Rules.of(active)
        if named := self._rules.plan or self._rules.block:
            self.name = named.name
        if (plan := self._rules.plan) and plan.method != "auto":  # a compiled call does not choose
            self.runner.choice = Choice.by_name(plan.method)
        self._wire()

    def _wire(self) -> None:
        """Put on the module what the rules need now, and take off the rest."""
        patch, rules = Patch.of(self._host), self._rules
        needed = bool(self.requests or self._waiting or self._pins)
        if needed:
            patch.guests[self._key] = self
        self.lender.watch(bool(rules.plan or self._pins))
        if not self._key:  # a projection is never called
            if needed:
                self._wrapper.install()
            guarded = rules.plan or (rules.block and not rules.block.inside_block)
            self._wrapper.guard(self.name if guarded else None)
            if not needed:
                self._wrapper.uninstall()
        if not needed:
            patch.guests.pop(self._key, None)
            patch.leave_if_empty()


def _key(layer: nn.Module) -> str:
    return layer.key if isinstance(layer, InProjection) else ""


# While tracing, since a checkpoint in a compiled graph may have no side effect.
_note_traced_call = at_trace_time(Attachment._note_call)


@at_trace_time
def _run_waiting(attachment: Attachment) -> None:
    for check in list(attachment._waiting):
        check()
