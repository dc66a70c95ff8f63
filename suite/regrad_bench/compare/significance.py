"""SciPy's tests, as `compare` and the papers' verdicts use them. All are two-sided."""

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from scipy import stats

LEVEL = 0.05


class Estimate(NamedTuple):
    """A mean, its 95% interval, and the p-value of its being 0."""

    mean: float
    low: float
    high: float
    p: float


def mean_of(values: Sequence[float]) -> Estimate:
    """Student's test of two or more values, which may be the differences of pairs."""
    if len(set(values)) == 1:
        return _without_spread(values[0])
    return _estimate(fmean(values), stats.ttest_1samp, values, 0)


def gain_of(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Student's test of three or more values in all. So few cannot tell two spreads apart."""
    if len(set(before)) == len(set(after)) == 1:
        return _without_spread(after[0] - before[0])
    return _estimate(fmean(after) - fmean(before), stats.ttest_ind, after, before)


def sign_test(before: Sequence[float], after: Sequence[float]) -> tuple[int, float]:
    """How many more pairs rose than fell, and the p-value."""
    rose = sum(new > old for old, new in zip(before, after, strict=True))
    fell = sum(new < old for old, new in zip(before, after, strict=True))
    return rose - fell, float(stats.binomtest(rose, rose + fell).pvalue) if rose + fell else 1.0


def fraction_interval(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's."""
    low, high = stats.binomtest(successes, trials).proportion_ci(1 - LEVEL, method="wilson")
    return float(low), float(high)


def discoveries(families: Sequence[Sequence[float]]) -> list[list[bool]]:
    """Which p-values stand out. If nothing has changed, the chance that any does is `LEVEL`.

    The families share the level equally. Within one, Benjamini and Hochberg's correction holds
    it however many tests there are, and loses little when many things change at once.
    """
    level = LEVEL / max(len(families), 1)
    return [(stats.false_discovery_control(family) < level).tolist() for family in families]


def _without_spread(mean: float) -> Estimate:
    return Estimate(mean, mean, mean, float(mean == 0))


def _estimate(mean: float, test: Any, *samples: object) -> Estimate:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # of a side whose values are all alike
        result = test(*samples)
    low, high = result.confidence_interval(1 - LEVEL)
    return Estimate(mean, float(low), float(high), float(result.pvalue))
