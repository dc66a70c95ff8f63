"""Searching for the cut that meets a budget of FLOPs or of time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import torch
from torch import nn

from regrad.pruning.choice import Counts
from regrad.pruning.costs import Cost, Meter
from regrad.pruning.dependency_groups import cuts_for
from regrad.pruning.ladders import Ladder

# How far below the budget is near enough. Timings are too noisy for less.
_FLOPS_SLACK, _TIME_SLACK = 0.01, 0.04
_MOST_PASSES = 3
_FAR = 0.1

_Rung = tuple[Ladder, int]


@dataclass
class UnmeasurableCut(Exception):
    """A cut could not be measured. The proof may know which group is to blame."""

    counts: Counts
    cause: Exception


def fast_multiple(model: nn.Module) -> int:
    """The float32 channels in a vector of the CPU, or in a tile of a GPU's matrix units."""
    on_cpu = next(model.parameters()).is_cpu
    return 16 if on_cpu and torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


@dataclass(frozen=True)
class CostBudget:
    meter: Meter
    flops: float | None
    speedup: float | None
    scope: str
    round_to: int

    def choose(self, ladders: Sequence[Ladder]) -> Counts:
        """Bisect one order of all steps. A ladder whose next step overshoots is then left alone."""
        limit = self.flops or 1 / (self.speedup or 1)
        if limit == 1:
            return {}
        enough = limit * (1 - (_FLOPS_SLACK if self.flops else _TIME_SLACK))
        offers = [offer for ladder in ladders for offer in self._offers(ladder)]
        steps = [step for _, step in sorted(offers, key=lambda offer: offer[0])]
        best = dict(steps)
        if (nearest := self._cost(best)) > limit:
            raise ValueError(self._out_of_reach(nearest))
        taken: Counts = {}
        for _ in range(_MOST_PASSES):
            low, high = 0, len(steps)
            while high - low > 1 and nearest < enough:
                middle = (low + high) // 2
                if (cost := self._cost(counts := taken | dict(steps[:middle]))) > limit:
                    low = middle
                    continue
                high = middle
                if cost > nearest:
                    best, nearest = counts, cost
            taken |= dict(steps[:low])
            steps = [step for step in steps[high:] if step[0] is not steps[low][0]]
        return best

    def warn_if_far(self, before: Cost, after: Cost) -> None:
        if self.speedup:
            name, asked = "speedup", self.speedup
            found = (before.seconds or 1) / (after.seconds or 1)  # at 1, nothing was timed
        else:
            name, asked, found = "flops", self.flops or 1, after.flops / before.flops
        if abs(found / asked - 1) > _FAR:
            warnings.warn(
                f"the nearest cut that meets {name}={asked} gives {found:.3g}, since widths go in "
                f"multiples of round_to={self.round_to}, and heads and groups in equal parts",
                stacklevel=5,  # past two decorators
            )

    def _offers(self, ladder: Ladder) -> Iterator[tuple[float, _Rung]]:
        """Each step with its rank: the fraction at which `ratio` would take it, or its score."""
        rank = -math.inf
        for before, count in pairwise(sorted({0, *ladder.counts(self.round_to)})):
            fraction = 1 - (ladder.widths[before] + ladder.widths[count]) / 2 / ladder.widths[0]
            rank = max(
                rank, fraction if self.scope == "layer" else fmean(ladder.scores[before:count])
            )
            yield rank, (ladder, count)

    def _cost(self, counts: Counts) -> float:
        """As a fraction of the whole model's."""
        cuts = cuts_for({x: y for each, n in counts.items() for x, y in each.removal(n).items()})
        try:
            return self.meter.flops_left(cuts) if self.flops else self.meter.time_left(cuts)
        except Exception as error:  # the model's own code, which may raise anything
            raise UnmeasurableCut(counts, error) from error

    def _out_of_reach(self, cost: float) -> str:
        if self.flops:
            asked, best = f"flops={self.flops}", f"flops={math.ceil(cost * 1e4) / 1e4:g}"
        else:
            asked, best = f"speedup={self.speedup}", f"speedup={math.floor(100 / cost) / 100:g}"
        return (
            f"{asked} is out of reach: with each layer that can be cut at its narrowest, in "
            f"multiples of round_to={self.round_to}, the best is {best}"
        )
