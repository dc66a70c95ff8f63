"""The difference of two mean test scores, with its paired 95% interval."""

import math
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from regrad_bench.records import Record, Training
from regrad_bench.report.stats.noise import critical_value, example_noise, seed_noise

_SECOND_MINUS_FIRST = np.array([-1, 1, 0, 0])
_ROUNDING = 1e-7  # of float32 scores, relative to their size


@dataclass(frozen=True)
class ScoreChange:
    mean: float
    low: float | None  # None if nothing shows a spread
    high: float | None
    over_seeds: bool  # whether the interval covers other seeds,
    test_size: int | None  # and other examples, of which there were so many


def change_of(record: Record) -> ScoreChange | None:
    """From dense to the rule, at a budget of 1. A cell of plain dense has none."""
    if record.accuracy is None or str(record.cell.rule) == "dense":
        return None
    return score_change(record.accuracy.dense.trainings, record.accuracy.rule.trainings)


@lru_cache(maxsize=1024)
def score_change(
    before: tuple[Training, ...], after: tuple[Training, ...], *, paired: bool = True
) -> ScoreChange:
    """Always paired by example. `paired` is by seed, where both have the same ones.

    A difference is linear, so the bootstrap's variance is known without drawing.
    """
    first, second = ([sorted(side, key=lambda each: each.seed)] for side in (before, after))
    old, new = (fmean(each.test_accuracy for each in side) for side in (before, after))
    seeds, examples = seed_noise(first, second, paired=paired), example_noise(first, second)
    noises, test_size = seeds + examples, examples[0].degrees + 1 if examples else None
    variances = [max(0, _SECOND_MINUS_FIRST @ n.covariance @ _SECOND_MINUS_FIRST) for n in noises]
    if (error := math.sqrt(sum(variances))) <= _ROUNDING * max(abs(old), abs(new)):
        return ScoreChange(new - old, None, None, bool(seeds), test_size)
    reach = critical_value(noises, variances) * error
    return ScoreChange(new - old, new - old - reach, new - old + reach, bool(seeds), test_size)
