"""Treatments as text: `topk:keep=0.05,scope=map`, or a user's own, `mine.py:MyRule:limit=1`."""

import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

import regrad
from regrad_bench.errors import UserError, unknown
from regrad_bench.plugins.arguments import Value, parse_settings, parse_value, settings_for
from regrad_bench.plugins.loading import call_plugin, find_plugin, plugin_name, split_name
from regrad_bench.records import RuleSpec
from regrad_bench.treatments.dense import Dense
from regrad_bench.treatments.pruning.stages import Prune
from regrad_bench.treatments.rule import RuleTreatment
from regrad_bench.treatments.treatment import Treatment

RuleBuilder = Callable[..., regrad.Rule | Treatment]

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")


def _transform(on: str = "grad_output") -> regrad.Rule:
    """Text holds no function, so this is the identity: it measures what a Transform costs."""
    return regrad.Transform(_identity, on)


def _identity(grad: Tensor, _: object) -> Tensor:
    return grad


def _straight_through(
    fn: str = "round", on: str = "weight", clip: float | None = None, step: float = 1
) -> regrad.Rule:
    """`fn` in units of `step`."""
    if fn not in _ROUNDINGS:
        raise unknown("straight_through fn", str(fn), _ROUNDINGS)
    if type(step) not in (int, float) or not 0 < step < math.inf:
        raise ValueError(f"step must be a number above 0, not {step!r}")
    rounding = getattr(torch, fn)
    if step == 1:  # two passes fewer over the tensor
        return regrad.StraightThrough(rounding, on, clip)
    return regrad.StraightThrough(lambda tensor: step * rounding(tensor / step), on, clip)


RULES: dict[str, RuleBuilder] = {
    **{name: rule for name, rule in regrad.RULES.items() if rule is not regrad.Mask},
    "transform": _transform,
    "straight_through": _straight_through,
    "prune": Prune,
    "dense": Dense,
}


def setting_names(rule: str) -> list[str]:
    return list(inspect.signature(_builder(rule)).parameters)


def rule_plugin(text: str) -> str | None:
    return plugin_name("rule", text, RULES)


def build_treatment(spec: RuleSpec) -> Treatment:
    if isinstance(built := build_rule(spec), Treatment):
        return built
    return RuleTreatment(lambda: cast(regrad.Rule, build_rule(spec)))


def build_rule(spec: RuleSpec) -> regrad.Rule | Treatment:
    settings: dict[str, Any] = {
        key: parse_value(value) if isinstance(value, str) else value
        for key, value in spec.settings.items()
    }
    if spec.name in RULES:
        return RULES[spec.name](**settings)
    rule = call_plugin(f"Rule {str(spec)!r}", _builder(spec.name), settings)
    if not isinstance(rule, regrad.Rule | Treatment):
        raise UserError(f"Rule {spec.name} gives {type(rule).__name__}, not a regrad rule.")
    return rule


def _builder(name: str) -> RuleBuilder:
    if name in RULES:
        return RULES[name]
    if name in regrad.RULES:
        raise UserError(
            f"Rule {name!r} needs a tensor or a function, which text cannot give. Return it from "
            "a function in a file, and name that: --rule mine.py:build."
        )
    return find_plugin("rule", name, RULES)


def parse_rule(text: str) -> RuleSpec:
    """Read a rule and try its settings. They come back in the rule's own order."""
    where, (name, rest) = f"Rule {text!r}", split_name(text)
    spec = _spec(name, settings_for(_builder(name), where, name, rest))
    try:
        build_rule(spec)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where}: {error}") from error
    return spec


def respelled(rule: RuleSpec, text: str) -> RuleSpec:
    """The rule from a text that differs from it only in its paths."""
    name, rest = split_name(text)
    return _spec(name, parse_settings(f"Rule {text!r}", name, rest, list(rule.settings)))


def _spec(name: str, settings: dict[str, Value]) -> RuleSpec:
    """JSON has no inf or nan, so these stay text until the rule is built."""
    unwritable = {k: v for k, v in settings.items() if type(v) is float and not math.isfinite(v)}
    return RuleSpec(name, settings | {key: str(value) for key, value in unwritable.items()})
