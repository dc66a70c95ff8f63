"""How mean scores and step costs would vary with other seeds and other test examples.

Seeds and examples are each resampled with Gaussian weights (the multiplier bootstrap). A mean then
varies with the covariance that is found here, so a draw costs nothing for each example. Drawing
three seeds with replacement instead has ten outcomes and no tails.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from regrad_bench.records import Training

LEVEL = 0.95
MAX_DEGREES = 1000  # beyond which Student's quantile is the normal one to 0.2%

Side = Sequence[Sequence[Training]]  # by budget; each has the same seeds in the same order


@dataclass(frozen=True)
class Noise:
    """From one source. It is of the points of both sides: their scores, then their log costs."""

    covariance: np.ndarray
    degrees: int  # of freedom

    def draws(self, count: int, generator: np.random.Generator) -> np.ndarray:
        values, vectors = np.linalg.eigh(self.covariance)
        root = vectors * np.sqrt(values.clip(0)) @ vectors.T  # unique, unlike the vectors
        return generator.standard_normal((count, len(root))) @ root


def by_seed(side: Side) -> np.ndarray:
    """Shaped (seed, 2, budget): scores and log costs. An untimed training costs the side's mean."""
    costs = {each: np.log(cost) for point in side for each in point if (cost := each.step_cost)}
    usual = fmean(costs.values()) if costs else 0.0
    points = [[(each.test_accuracy, costs.get(each, usual)) for each in point] for point in side]
    return np.array(points).transpose(1, 2, 0)


def seed_noise(first: Side, second: Side, *, paired: bool = True) -> list[Noise]:
    """Empty if a side has one seed. Sides with the same seeds are resampled together."""
    a, b = by_seed(first), by_seed(second)
    if min(len(a), len(b)) < 2:
        return []
    if paired and [each.seed for each in first[0]] == [each.seed for each in second[0]]:
        return [_of_mean(np.dstack([a, b]))]
    still_a, still_b = np.zeros((len(b), *a.shape[1:])), np.zeros((len(a), *b.shape[1:]))
    return [_of_mean(np.dstack([a, still_b])), _of_mean(np.dstack([still_a, b]))]


def example_noise(first: Side, second: Side) -> list[Noise]:
    """Empty unless every training that ended has a score for each of the same examples."""
    points = [*first, *second]
    counts = {t.examples.count if t.examples else 0 for p in points for t in p if not t.diverged}
    if len(counts) != 1 or (count := counts.pop()) < 2:
        return []
    means = np.array([sum(_scores(each, count) for each in point) / len(point) for point in points])
    if not np.isfinite(means).all():
        return []
    return [Noise(np.pad(np.cov(means) / count, (0, len(points))), count - 1)]


def critical_value(noises: Sequence[Noise], variances: Sequence[float]) -> float:
    """How many standard errors a 95% interval reaches, if each noise adds one of the variances.

    A few seeds estimate their variance poorly, so this is Student's quantile, at Satterthwaite's
    degrees of freedom.
    """
    fractions = np.array(variances) / (sum(variances) or 1)
    spread = sum(part**2 / noise.degrees for part, noise in zip(fractions, noises, strict=True))
    return student_quantile(1 / max(spread, 1 / MAX_DEGREES))


def student_quantile(degrees: float) -> float:
    """Two-sided. The angle of t / √degrees has the density cos^(degrees − 1)."""
    edges = np.linspace(0, np.pi / 2, 4097)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(LEVEL * mass[-1], mass, edges[1:])))


def _scores(training: Training, count: int) -> np.ndarray:
    if training.examples and training.examples.count == count:
        return np.array(training.examples.values)
    return np.full(count, training.test_accuracy)


def _of_mean(samples: np.ndarray) -> Noise:
    count = len(samples)
    return Noise(np.cov(samples.reshape(count, -1), rowvar=False) / count, count - 1)
