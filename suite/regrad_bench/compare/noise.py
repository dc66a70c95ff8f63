"""How likely noise alone is to part two measurements so far: two-sided p-values."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, pvariance, stdev
from typing import NamedTuple

from scipy import stats

from regrad_bench.records import Scores, Speed, Speedup

FLOOR = 1e-9  # under a spread, which a coarse clock or a small test set can make exactly 0
LEAST_FREEDOM = 6  # four runs a side; with fewer, Student's test would find less than one run does


class Error(NamedTuple):
    """The standard error of a difference, and the degrees of freedom of its estimate."""

    size: float
    freedom: float = math.inf

    def p(self, difference: float) -> float:
        return float(2 * stats.t.sf(abs(difference) / self.size, self.freedom))

    @property
    def detectable(self) -> float:
        """The true difference that is found four times in five."""
        return float(self.size * stats.t.ppf([0.975, 0.8], self.freedom).sum())


def speed_error(a: Sequence[Speed], b: Sequence[Speed], part: str, drift: float) -> Error:
    """Of the logarithm of two sides' speed-ups: Student's, from the spread of their runs.

    Few runs show that badly. Their intervals, and an assumed `drift` of each, are then a floor.
    """
    freedom, weight = len(a) + len(b) - 2, 1 / len(a) + 1 / len(b)
    sides = ([math.log(getattr(run, part).median) for run in side] for side in (a, b))
    seen = sum(len(logs) * pvariance(logs) for logs in sides) / max(freedom, 1)
    if freedom >= LEAST_FREEDOM:
        return Error(max(math.sqrt(weight * seen), FLOOR), freedom)
    within = (log_error(getattr(run, part), run.builds or run.pairs) for run in (*a, *b))
    assumed = fmean(error**2 for error in within) + drift**2
    return Error(math.sqrt(weight * max(seen, assumed)))


def mean_over_runs(speedups: Sequence[Speedup]) -> Speedup:
    """The geometric mean, with Student's 95% interval."""
    logs = [math.log(each.median) for each in speedups]
    reach = stats.t.ppf(0.975, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
    return Speedup(*(math.exp(fmean(logs) + end) for end in (0, -reach, reach)))


def log_error(speedup: Speedup, samples: int) -> float:
    """The standard error of a speed-up's logarithm, from the width of its interval."""
    return max(math.log(speedup.high / speedup.low) / (2 * _errors_to_an_end(samples)), FLOOR)


@cache
def _errors_to_an_end(samples: int) -> float:
    """Not 1.96: an interval between order statistics covers more than 95%, by `samples`."""
    left_out = max(stats.binom.ppf(0.025, samples, 0.5) - 1, 0)  # at each end
    return float(stats.norm.isf(stats.binom.cdf(left_out, max(samples, 2), 0.5)))


def accuracy_p(a: Scores, b: Scores) -> float | None:
    """Student's test over the seeds; None if neither side has a spread.

    Not paired by seed: any change in rounding sends a training down another path. The spread is
    pooled, since two or three seeds cannot tell two spreads apart.
    """
    if a.std is None and b.std is None:
        return None
    first, second = ((s.mean, max(s.std or 0, FLOOR), len(s.trainings)) for s in (a, b))
    return float(stats.ttest_ind_from_stats(*first, *second).pvalue)


def successes_p(a: Sequence[float], b: Sequence[float]) -> float:
    """The sign test over the images, which both runs attack in the same order."""
    won = sum(new > old for old, new in zip(a, b, strict=True))
    lost = sum(new < old for old, new in zip(a, b, strict=True))
    return float(stats.binomtest(won, won + lost).pvalue) if won + lost else 1.0
