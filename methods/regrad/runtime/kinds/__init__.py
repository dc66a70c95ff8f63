"""How the kinds of rule in `rules/base.py` run. Importing a kind registers it."""

from regrad.runtime.kinds import edit, mask_weight, select, substitute

__all__ = ["edit", "mask_weight", "select", "substitute"]
