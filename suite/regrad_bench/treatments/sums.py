"""Where `a+b` is cut. A number, a path and a plug-in's setting may hold a `+` of their own."""

import os
import re
from collections.abc import Collection

from regrad_bench.core.paths import typed_path
from regrad_bench.errors import UserError
from regrad_bench.plugins.arguments import parse_value
from regrad_bench.plugins.loading import file_of, group_of, installed

MAX_SIGNS = 100
_NAME = re.compile(r"[^:+]*")
_NUMBER = re.compile(r"[\d.]|inf\b|nan\b")


def split_sum(text: str, built_in: Collection[str]) -> list[str]:
    if "+" not in text:
        return [text]
    if text.count("+") > MAX_SIGNS:
        raise UserError(f"A rule has more than the limit of {MAX_SIGNS} plus signs.")
    names, parts, rest = {*built_in, *installed(group_of("rule"))}, [], text.strip()
    while (cut := _first_cut(rest, built_in, names)) is not None:
        parts.append(rest[:cut].strip())
        rest = rest[cut + 1 :].strip()
    if not all(parts := [*parts, rest]):
        raise UserError(f"Rule {text!r} needs a rule on each side of a +.")
    return parts


def _first_cut(text: str, built_in: Collection[str], names: Collection[str]) -> int | None:
    is_file = _starts_with_file(text) or _name(text) not in names
    start = len(file_of(text) or "") if is_file else 0
    for cut in (index for index in range(start, len(text)) if text[index] == "+"):
        _, has_settings, value = text[start:cut].rpartition("=")
        after = text[cut + 1 :].strip()
        if not has_settings or _name(after) in names or _starts_with_file(after):
            return cut
        # A mistyped rule must not pass for the end of a setting.
        takes_no_plus = _name(text) in built_in or not isinstance(parse_value(value.strip()), str)
        if takes_no_plus and not _NUMBER.match(after):
            return cut
    return None


def _name(text: str) -> str:
    return _NAME.findall(text)[0].strip()


def _starts_with_file(text: str) -> bool:
    file = file_of(text)
    return bool(file and os.path.isfile(typed_path(file)))  # noqa: PTH113 (never raises)
