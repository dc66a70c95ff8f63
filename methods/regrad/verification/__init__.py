"""`verify`, and the checks of the kinds in `rules/base.py`. Importing a check registers it."""

from regrad.verification import edits, int8, selections, substitutes

__all__ = ["edits", "int8", "selections", "substitutes"]
