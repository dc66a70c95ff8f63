"""Each kind of rule has its own check that a method computes it. Register a new one in `CHECKS`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from regrad.core.registry import Registry
from regrad.rules.base import SubstituteRule
from regrad.runtime.attachment import Attachment
from regrad.runtime.handle import Handle
from regrad.verification.distance import Step
from regrad.verification.recording import LayerCall, record_calls
from regrad.verification.replay import Verdict
from regrad.verification.report import Finding


class Checked(NamedTuple):
    step: Step  # with the rule
    findings: dict[str, Finding]
    bypassed: list[str]  # the layers that were never called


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
    with record_calls(handle) as calls:
        ours = step()
    handle.pause()  # each layer is replayed on its own, also one that lies inside another
    found, bypassed = {}, [name for name in calls if not calls[name]]
    for name, attachment in handle._attachments.items():
        if isinstance(handle.rule, SubstituteRule):  # it may itself be why no gradient came
            for call in calls[name]:
                call.invent_grad()
        attachment.layer._forward_hooks.clear()  # the recorded dL/dy is from before them
        if reached := [call for call in calls.pop(name) if call.grad is not None]:
            for call in reached:  # a parent's use of the weight is replayed as a layer of its own
                Attachment.of(call.layer).set(handle, attachment.requests[handle])
            results = [check(handle, call.layer, call) for call in reached]
            errors, problems, torch_errors = zip(*results, strict=True)
            problem = next(filter(None, problems), "")
            found[name] = Finding(reached[-1].method, max(errors), problem, max(torch_errors))
    return Checked(ours, found, bypassed)
