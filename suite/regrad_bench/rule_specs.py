"""Rules as text: `topk:keep=0.05,scope=map`."""

import inspect
from contextlib import suppress
from typing import Any

import regrad
from regrad_bench.errors import UserError, unknown
from regrad_bench.peers import Dense
from regrad_bench.records import RuleSpec

RULES: dict[str, type[regrad.Rule | Dense]] = {**regrad.RULES, "dense": Dense}


def setting_names(rule: str) -> list[str]:
    return list(inspect.signature(RULES[rule]).parameters)


def build_rule(spec: RuleSpec) -> regrad.Rule | Dense:
    settings: dict[str, Any] = spec.settings
    return RULES[spec.name](**settings)


def parse_rule(text: str) -> RuleSpec:
    """Read a rule and try its settings. They come back in the rule's own order."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name not in RULES:
        raise unknown("rule", name, list(RULES))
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
    return spec


def _parse_value(text: str) -> bool | int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
