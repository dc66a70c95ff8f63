"""Which channels go: the lowest-ranked ones, or those that the user names."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.layers import is_linear_layer, label
from regrad.errors import near
from regrad.pruning.cuts import Cut, check_cut
from regrad.pruning.dependency_groups import DependencyGroup, Removal


def lowest(
    scores: Mapping[DependencyGroup, Tensor], ratio: float, scope: str, round_to: int
) -> Removal:
    """The fraction `ratio` of lowest scores. Ties go to the lower index, and none is emptied."""
    steps = {group: _steps(group, values) for group, values in scores.items()}
    if scope == "layer":
        counts = {group: ratio * group.size for group in steps}
    else:
        counts = _global_counts(steps, scores, ratio)
    removal = {}
    for group, rows in steps.items():
        count = _feasible(counts[group], group.size, rows.shape[1], round_to)
        removal[group] = rows.flatten()[:count]
    return removal


def _steps(group: DependencyGroup, scores: Tensor) -> Tensor:
    """The channels from the lowest up, in rows that take the same fraction of every stratum."""
    strata = group.strata()
    rows = math.gcd(*map(len, strata))
    ranked = [channels[scores[channels].argsort(stable=True)] for channels in strata]
    return torch.cat([channels.view(rows, -1) for channels in ranked], dim=1)


def _global_counts(
    steps: Mapping[DependencyGroup, Tensor], scores: Mapping[DependencyGroup, Tensor], ratio: float
) -> dict[DependencyGroup, float]:
    offers = [
        (value, group)
        for group, rows in steps.items()
        for value in scores[group][rows[:-1]].mean(1).tolist()
    ]
    left = ratio * sum(group.size for group in steps)
    counts = dict.fromkeys(steps, 0.0)
    for _, group in sorted(offers, key=operator.itemgetter(0)):
        if left < (step := steps[group].shape[1]) / 2:
            break
        counts[group] += step
        left -= step
    return counts


def _feasible(count: float, size: int, step: int, round_to: int) -> int:
    """The count nearest to `count` that leaves a positive multiple of `step` and `round_to`."""
    unit = math.lcm(step, round_to)
    if not count or unit > size:
        return 0
    return size - unit * min(max(round((size - count) / unit), 1), size // unit)


def read_filters(model: nn.Module, filters: object) -> dict[str, list[int]]:
    """The user's indices, checked, under each layer's first name."""
    if not isinstance(filters, Mapping):
        raise TypeError(f"filters is a dict such as {{'conv1': [0, 3]}}, not {filters!r}")
    first_names = {module: name for name, module in model.named_modules()}
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if is_linear_layer(module)
    }
    found: dict[str, set[int]] = {}
    for name, indices in filters.items():
        if name not in layers:
            raise ValueError(
                f"filters names {name!r}, which is not a Linear layer or convolution of the "
                f"model. {near(str(name), layers)}"
            )
        found.setdefault(first_names[layers[name]], set()).update(_indices(name, indices))
    for name, chosen in found.items():
        check_cut(name, layers[name], Cut(tuple(chosen), ()))
    return {name: sorted(chosen) for name, chosen in found.items() if chosen}


def _indices(name: str, given: Any) -> list[int]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, Iterable):
        values = list(values)
        if all(isinstance(value, Integral) and not isinstance(value, bool) for value in values):
            return [int(value) for value in values]
    raise TypeError(f"the filters of layer {label(name)!r} must be a list of integer indices")


def named(groups: Sequence[DependencyGroup], filters: Mapping[str, Sequence[int]]) -> Removal:
    """The channels that hold the given filters."""
    removal = {}
    for group in groups:
        channels = torch.cat(
            [
                member.channels[torch.isin(member.indices, torch.tensor(filters[member.name]))]
                for member in group.members
                if member.side == "outputs" and member.name in filters
            ]
        )
        if len(channels):
            removal[group] = channels
    return removal
