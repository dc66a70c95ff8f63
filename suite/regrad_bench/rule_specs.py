"""Rules as text: `topk:keep=0.05,scope=map`, or a user's own, `mine.py:MyRule:limit=1`."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

import regrad
from regrad_bench.errors import UserError, unknown
from regrad_bench.peers import Dense
from regrad_bench.plugins import load_plugin, split_plugin
from regrad_bench.pruning.settings import Prune
from regrad_bench.records import RuleSpec

Build = Callable[..., regrad.Rule | Dense]

_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")


def _transform(on: str = "grad_output") -> regrad.Rule:
    """Text holds no function, so this is the identity: it measures what a Transform costs."""
    return regrad.Transform(_identity, on)


def _identity(grad: Tensor, _: object) -> Tensor:
    return grad


def _straight_through(
    fn: str = "round", on: str = "weight", clip: float | None = None
) -> regrad.Rule:
    if fn not in _ROUNDINGS:
        raise unknown("straight_through fn", str(fn), _ROUNDINGS)
    return regrad.StraightThrough(getattr(torch, fn), on, clip)


RULES: dict[str, Build] = {
    **{name: rule for name, rule in regrad.RULES.items() if rule is not regrad.Mask},
    "transform": _transform,
    "straight_through": _straight_through,
    "prune": Prune,
    "dense": Dense,
}


def setting_names(rule: str) -> list[str]:
    return list(inspect.signature(_builder(rule)).parameters)


def build_rule(spec: RuleSpec) -> regrad.Rule | Dense:
    settings: dict[str, Any] = spec.settings
    rule = _builder(spec.name)(**settings)
    if not isinstance(rule, regrad.Rule | Dense):
        raise UserError(f"Rule {spec.name} gives {type(rule).__name__}, not a regrad rule.")
    return rule


def _builder(name: str) -> Build:
    if name in RULES:
        return RULES[name]
    if split_plugin(name):
        return load_plugin(name)
    if name in regrad.RULES:
        raise UserError(
            f"Rule {name!r} needs a tensor or a function, which text cannot give. Return it from "
            "a function in a file, and name that: --rule mine.py:build."
        )
    raise unknown("rule", name, list(RULES))


def parse_rule(text: str) -> RuleSpec:
    """Read a rule and try its settings. They come back in the rule's own order."""
    name, rest = (part.strip() for part in split_plugin(text) or text.partition(":")[::2])
    known = setting_names(name)
    given = {}
    for item in rest.split(",") if rest else ():
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise UserError(f"Rule {text!r}: write each setting as name=value, not {item!r}.")
        if key not in known:
            raise unknown(f"{name} setting", key, known)
        if key in given:
            raise UserError(f"Rule {text!r} sets {key} twice.")
        given[key] = _parse_value(value)
    spec = RuleSpec(name, {key: given[key] for key in known if key in given})
    try:
        build_rule(spec)
    except (TypeError, ValueError) as error:
        raise UserError(f"Rule {text!r}: {error}") from error
    except UserError:
        raise
    except Exception as error:  # in the user's own code
        raise UserError(f"Rule {text!r}: {type(error).__name__}: {error}") from error
    return spec


def _parse_value(text: str) -> bool | int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
