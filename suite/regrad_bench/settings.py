"""The settings after a rule's or a model's name: `keep=0.05,scope=map`."""

from collections.abc import Sequence
from contextlib import suppress

from regrad_bench.errors import UserError, unknown

Value = bool | int | float | str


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
        given[key] = _parse_value(value)
    return {key: given[key] for key in known if key in given}


def _parse_value(text: str) -> Value:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
