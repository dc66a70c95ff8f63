"""The library's own exception, and the wording that its errors share."""

from collections.abc import Iterable
from difflib import get_close_matches


class Unsupported(RuntimeError):
    """A method cannot do a rule on a layer. The message gives the reason."""


def near(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices closest to a mistyped name."""
    choices = list(choices)
    if close := get_close_matches(name, choices, n=5, cutoff=0.5):
        return f"Did you mean {', '.join(map(repr, close))}?"
    more = ", ..." if len(choices) > 10 else ""
    return f"The choices are {', '.join(map(repr, choices[:10]))}{more}." if choices else ""
