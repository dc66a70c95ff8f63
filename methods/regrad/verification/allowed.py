"""Whether the masks that a method chose are ones that its rule could choose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regrad.core.registry import Registry
from regrad.rules import Sample, TopK
from regrad.rules.base import GradientRule, Selection

ALLOWED: Registry[Callable[[Any, Tensor, Selection], bool]] = Registry()


def is_allowed(rule: GradientRule, grad: Tensor, selection: Selection) -> bool:
    return (ALLOWED.find(rule) or _same_as_the_rules)(rule, grad, selection)


def _same_as_the_rules(rule: GradientRule, grad: Tensor, selection: Selection) -> bool:
    nonzero = grad != 0  # keeping a zero and dropping it are the same thing
    pairs = zip(selection, rule.select(grad), strict=True)
    return all(torch.equal(found.mask & nonzero, own.mask & nonzero) for found, own in pairs)


@ALLOWED.register(TopK)
def _top_k(rule: TopK, grad: Tensor, selection: Selection) -> bool:
    if selection.input is not selection.weight:
        return False
    if _same_as_the_rules(rule, grad, selection):
        return True
    if rule.scope != "channel":
        return False
    # A channel's size is a sum, so the order of summation may swap two that all but tie.
    kept, own, nonzero = selection.input.mask, rule.select(grad).input.mask, grad != 0
    size = rule.sizes(grad)
    chosen = (kept & nonzero).sum_to_size(size.shape) > 0
    cut = size[own].min()
    swapped = size[(chosen != own) & (size > 0)]
    return (
        torch.equal(kept & nonzero, chosen & nonzero)
        and bool(chosen.sum() == (own & (size > 0)).sum())
        and bool(((swapped - cut).abs() <= 1e-12 * cut).all())
        and not bool((swapped == cut).all())  # an exact tie has one right answer
    )


@ALLOWED.register(Sample)
def _sample(rule: Sample, grad: Tensor, selection: Selection) -> bool:
    """One draw shows only the structure; the probabilities are for the test of bias."""
    nonzero = grad != 0
    for pick, p in zip(selection, rule.probabilities(grad), strict=True):
        kept = pick.mask & nonzero
        units = kept.sum_to_size(p.shape) > 0
        if not torch.equal(kept, units & nonzero) or ((p == 1) & ~units).any():
            return False
    return True
