"""Removing filters from a model in the middle of its training."""

from regrad.pruning.plan import Plan, load_plan
from regrad.pruning.prune import prune_filters

__all__ = ["Plan", "load_plan", "prune_filters"]
