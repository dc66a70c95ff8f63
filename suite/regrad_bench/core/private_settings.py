"""The settings of a plug-in that a record must not show, such as `token=…` or a signed URL."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from regrad_bench.core.privacy import HIDDEN, cleaned, is_secret, secrets_in_urls

_SETTING = re.compile(r"(?<=[:,])(\s*(\w+)\s*=\s*)([^,]*[^,\s])")


class Aliases:
    """What stands for private values. Those that would look alike are numbered: *** and ***2."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._values: dict[tuple[str, str], list[str]] = defaultdict(list)
        given = {(name, value) for text in texts for _, name, value in _SETTING.findall(text)}
        # A value that is public as it is goes first, and so keeps its text.
        for name, value in sorted(given, key=lambda pair: (_public(*pair) != pair[1], pair)):
            self._values[name, _public(name, value)].append(value)

    def of(self, text: str) -> str:
        return with_values(text, self.of_value)

    def of_value(self, name: str, value: str) -> str:
        if (public := _public(name, value)) == value:
            return value
        if value not in (alike := self._values[name, public]):
            alike.append(value)
        number = alike.index(value) + 1
        if number == 1:
            return public
        return f"{public}{number}" if public.endswith(HIDDEN) else f"{public}#{HIDDEN}{number}"


def private_settings(text: str) -> list[tuple[str, str]]:
    """The names and values that `Aliases` changes."""
    return [(n, value) for _, n, value in _SETTING.findall(text) if _public(n, value) != value]


def secrets_in(texts: Iterable[str]) -> list[str]:
    """The credentials among the settings, which an error may quote without their names."""
    found = []
    for name, value in (pair for text in texts for pair in private_settings(text)):
        found += [value] if is_secret(name, value) else secrets_in_urls(value)
    return found


def with_values(text: str, change: Callable[[str, str], str]) -> str:
    """`change` gets each setting's name and value."""
    return _SETTING.sub(lambda found: found[1] + change(found[2], found[3]), text)


def _public(name: str, value: str) -> str:
    return HIDDEN if is_secret(name, value) else cleaned(value)
