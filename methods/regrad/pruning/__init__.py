"""Removing filters from a model in the middle of its training."""

from regrad.pruning.plan import PruningPlan, load_plan
from regrad.pruning.prune import prune_filters

__all__ = ["PruningPlan", "load_plan", "prune_filters"]
