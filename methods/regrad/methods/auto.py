"""Which method a layer gets."""

import warnings
from functools import cache
from typing import NamedTuple

from regrad.errors import Unsupported
from regrad.layers import label
from regrad.methods import METHODS
from regrad.methods.base import Job
from regrad.methods.fused_cpu import NOT_BUILT
from regrad.rules import TopK


class Choice(NamedTuple):
    method: str
    reason: str


def choose(name: str, job: Job, asked: str) -> Choice:
    """The method asked for, or under "auto" the first in order of speed that can do the job."""
    if job.dtype.is_complex:
        raise Unsupported(f"layer {label(name)!r}: no method takes complex numbers")
    ranked = _by_speed(job) if asked == "auto" else [Choice(asked, "asked for by name")]
    refusal = None
    for method, reason in ranked:
        passed_over, refusal = refusal, METHODS[method].refusal(job)
        if refusal is None:
            return Choice(method, passed_over or reason)
        if asked == "auto" and refusal.startswith(NOT_BUILT):
            _warn_once(f"regrad goes on with slower methods, because {refusal}")
            refusal = NOT_BUILT
    rules = " with ".join(
        type(rule).__name__ for rule in (job.gradient_rule, job.weight_rule) if rule
    )
    able = [other for other, method in METHODS.items() if method.refusal(job) is None]
    advice = f"Use {' or '.join(able)}" if able else "Leave it out of layers="
    raise Unsupported(f"{asked} cannot do {rules} on layer {label(name)!r}: {refusal}. {advice}")


def _by_speed(job: Job) -> list[Choice]:
    rule = job.gradient_rule
    stock_ops = [Choice("function", "stock ops, with no work repeated"), Choice("hooks", "")]
    if not isinstance(rule, TopK):
        return stock_ops
    return [
        Choice("fused_cpu", "computes from the kept entries alone"),
        Choice("fused_select", ""),
        *stock_ops,
    ]


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
