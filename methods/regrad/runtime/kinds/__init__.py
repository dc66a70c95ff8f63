"""How the kinds of rule in `rules/base.py` run. Importing a kind registers it."""

from regrad.runtime.kinds import edit, int8, mask_weight, select, substitute

__all__ = ["edit", "int8", "mask_weight", "select", "substitute"]
