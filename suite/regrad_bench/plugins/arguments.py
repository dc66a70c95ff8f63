"""The settings after the name of a rule, a model or a method: `keep=0.05,scope=map`."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from regrad_bench.errors import UserError, unknown

Value = bool | int | float | str


def settings_for(
    builder: Callable[..., Any], where: str, name: str, text: str, reserved: Collection[str] = ()
) -> dict[str, Value]:
    """Settings that are the builder's keyword arguments; with `**kwargs`, any."""
    parameters = inspect.signature(builder).parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        known += sorted(item.partition("=")[0].strip() for item in text.split(","))
    return parse_settings(where, name, text, [key for key in known if key not in reserved])


def parse_settings(where: str, name: str, text: str, known: Sequence[str]) -> dict[str, Value]:
    """The settings of `name`, in the order of `known`. Errors start with `where`."""
    given = {}
    for item in text.split(",") if text else ():
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise UserError(f"{where}: write each setting as name=value, not {item!r}.")
        if key not in known:
            raise unknown(f"{name} setting", key, known)
        if key in given:
            raise UserError(f"{where} sets {key} twice.")
        given[key] = parsed = parse_value(value)
        if isinstance(parsed, int) and not -(2**63) <= parsed < 2**64:
            raise UserError(f"{where}: {key} does not fit in 64 bits, as a whole number must.")
    return {key: given[key] for key in known if key in given}


def parse_value(text: str) -> Value:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
