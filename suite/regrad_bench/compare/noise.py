"""How likely noise alone is to part two measurements so far: two-sided p-values."""

import math
from collections.abc import Sequence
from functools import cache

from scipy import stats

from regrad_bench.records import Scores, Speedup

FLOOR = 1e-9  # under a spread, which a coarse clock or a small test set can make exactly 0


def log_error(speedup: Speedup, samples: int) -> float:
    """The standard error of a speed-up's logarithm, from the width of its interval."""
    return max(math.log(speedup.high / speedup.low) / (2 * _errors_to_an_end(samples)), FLOOR)


@cache
def _errors_to_an_end(samples: int) -> float:
    """Not 1.96: an interval between order statistics covers more than 95%, by `samples`."""
    left_out = max(stats.binom.ppf(0.025, samples, 0.5) - 1, 0)  # at each end
    return float(stats.norm.isf(stats.binom.cdf(left_out, max(samples, 2), 0.5)))


def normal_p(difference: float, error: float) -> float:
    return float(2 * stats.norm.sf(abs(difference) / error))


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
