"""`verify`, and the checks of the kinds in `rules/base.py`. Importing a check registers it."""

from regrad.verification import edits, selections, substitutes

__all__ = ["edits", "selections", "substitutes"]
