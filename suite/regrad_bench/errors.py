"""Mistakes that a user can put right."""

import difflib
from collections.abc import Iterable

MAX_LISTED = 12


class UserError(Exception):
    """One clear message, which the command line shows without a traceback."""


class MissingPackage(UserError):
    """A dependency is not there, as when a checkout runs in place."""


def near_choices(name: str, choices: Iterable[str]) -> list[str]:
    """The choices that most resemble `name`, whatever their case, best first."""
    by_folded = {choice.casefold(): choice for choice in choices}
    return [by_folded[match] for match in difflib.get_close_matches(name.casefold(), by_folded)]


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a `name` that is not among the `choices` of its `kind`, such as "model"."""
    known = list(choices)
    message = f"Unknown {kind} {name!r}."
    if near := near_choices(name, known):
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    elif known:
        more = f" and {len(known) - MAX_LISTED} more" if len(known) > MAX_LISTED else ""
        message += f" Choose from {', '.join(known[:MAX_LISTED])}{more}."
    return UserError(message)
