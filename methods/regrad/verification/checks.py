"""Each kind of rule has its own check that a method computes it. Register a new one in `CHECKS`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from regrad.core.registry import Registry
from regrad.errors import Unsupported
from regrad.rules import BackwardRule, EditRule, Int8, Mask, Sample, Transform
from regrad.rules.base import Rule, SubstituteRule
from regrad.runtime.attachment import Attachment
from regrad.runtime.handle import Handle
from regrad.runtime.kind import LayerKind, Request, kind_of
from regrad.runtime.plan import Plan
from regrad.verification.claims import ClaimCheck
from regrad.verification.distance import Step
from regrad.verification.recording import LayerCall, record_calls
from regrad.verification.replay import Verdict
from regrad.verification.report import Finding, OpCheck


class Checked(NamedTuple):
    step: Step  # with the rule
    findings: dict[str, Finding]
    bypassed: list[str]  # the layers that were never called
    ops: Sequence[OpCheck] = ()


# (the handle, a function that takes a step of its model, the dense step)
Check = Callable[[Handle, Callable[[], Step], Step], Checked]
CallCheck = Callable[[Handle, nn.Module, LayerCall], Verdict]

CHECKS: Registry[Check] = Registry()


def checks_each_call(*types: type) -> Callable[[CallCheck], CallCheck]:
    """A decorator that registers a check of one call of one layer, replayed on its own."""

    def register(check: CallCheck) -> CallCheck:
        CHECKS.register(*types)(partial(_check_calls, check))
        return check

    return register


def _check_calls(check: CallCheck, handle: Handle, step: Callable[[], Step], _: Step) -> Checked:
    with record_calls(handle._attachments) as calls:
        ours = step()
    handle.pause()  # each layer is replayed on its own, also one that lies inside another
    if _has_claim_to_test(handle.rule):
        check = partial(_with_claim, check, ClaimCheck(handle))
    found, bypassed = {}, [name for name in calls if not calls[name]]
    for name, attachment in handle._attachments.items():
        alone = partial(_check_alone, check, handle, attachment.requests[handle])
        if finding := finding_of(attachment, calls.pop(name), alone):
            found[name] = finding
    return Checked(ours, found, bypassed)


def what_is_checked(rule: Rule) -> str:
    """As in `Report.checked`."""
    if rule.claim and isinstance(kind_of(rule), LayerKind):
        return rule.claim
    return "consistency" if is_custom(rule) else "formula"


def is_custom(rule: Rule) -> bool:
    """Whether its class brings a formula of its own, and so perhaps a state."""
    return isinstance(rule, BackwardRule | EditRule) and type(rule) not in (Mask, Transform)


def _has_claim_to_test(rule: Rule) -> bool:
    """Two rules' own checks test for bias where they draw, which is sharper and cheaper."""
    return rule.claim is not None and type(rule) not in (Sample, Int8)


def _with_claim(
    check: CallCheck, claim: ClaimCheck, handle: Handle, layer: nn.Module, call: LayerCall
) -> Verdict:
    first = check(handle, layer, call)
    if first.problem:
        return first
    error, problem, torch_error = claim(call)
    return Verdict(max(error, first.error), problem, max(torch_error, first.torch_error))


def finding_of(
    attachment: Attachment, calls: list[LayerCall], check: Callable[[LayerCall], Verdict]
) -> Finding | None:
    """Over those of a layer's calls that a gradient reached; None if there are none."""
    # Such a rule may itself be why no gradient came.
    if any(isinstance(request.rule, SubstituteRule) for request in attachment.requests.values()):
        for call in calls:
            call.invent_grad()
    if not (reached := [call for call in calls if call.grad is not None]):
        return None
    verdicts = []
    with _without_forward_hooks(attachment.layer):  # the recorded dL/dy is from before them
        for call in reached:
            with call.autocast():
                verdicts.append(check(call))
    errors, problems, torch_errors = zip(*verdicts, strict=True)
    problem = next(filter(None, problems), "")
    return Finding(reached[-1].method, max(errors), problem, max(torch_errors))


@contextmanager
def _without_forward_hooks(layer: nn.Module) -> Iterator[None]:
    hooks = dict(layer._forward_hooks)
    layer._forward_hooks.clear()
    try:
        yield
    finally:
        layer._forward_hooks.update(hooks)


def _check_alone(check: CallCheck, handle: Handle, request: Request, call: LayerCall) -> Verdict:
    attachment = Attachment.of(call.layer)  # a parent's use of the weight is a layer of its own
    attachment.set(handle, request)
    try:
        Plan([replace(request, method=call.method)]).choice_for(call.layer, attachment._stock)
    except Unsupported:  # that method ran for another rule on the layer
        call = replace(call, method="auto")
    return check(handle, call.layer, call)
