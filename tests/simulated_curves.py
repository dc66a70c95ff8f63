"""Trainings whose true speed-up to accuracy is known, with the noise of real ones.

An example is right if the model's skill exceeds its difficulty plus luck, both of them normal.
"""

import zlib
from dataclasses import dataclass
from math import log2, sqrt

import numpy as np
from scipy.special import ndtr, ndtri, owens_t

from regrad_bench.records import CurvePoint, ExampleScores, PairedStep, Training

STEPS = 400
# By name: a step's cost, and what it learns, in dense steps. The speed-up is their ratio.
RULES = {
    "1.0, the same steps": (1, 1),
    "1.0, cheaper steps that learn less": (0.7, 0.7),
    "1.5, cheaper steps": (1 / 1.5, 1),
    "1.5, cheaper steps that learn less": (0.5, 0.75),
}


@dataclass(frozen=True)
class World:
    accuracy: float = 0.75  # of dense, at a budget of 1
    halving: float = 0.06  # what half the steps lose
    disagreement: float = 0.18  # the fraction of examples that just one of two trainings gets right
    seed_effect: float = 0.008  # the deviation of a training's accuracy, beyond its examples' luck
    shared: float = 0.3  # the fraction of that variance which all trainings of a seed share
    cost_noise: float = 0.05
    examples: int = 2000
    budgets: tuple[float, ...] = (0.25, 0.5, 1.0)

    @classmethod
    def random(cls, generator):
        limits = (0.55, 0.85), (0.04, 0.08), (0.10, 0.25), (0.003, 0.015), (0, 0.6)
        return cls(*(generator.uniform(*each) for each in limits))

    def expected(self, learned):
        """Each halving loses half as much again as the one before."""
        return self.accuracy - 2 * self.halving * (1.5 ** -log2(learned) - 1)

    @property
    def luck(self):
        """Its fraction of an example's variance, at which trainings disagree as they should."""
        fractions = np.linspace(0, 1, 101)
        disagreements = 4 * owens_t(ndtri(self.accuracy), np.sqrt(fractions / (2 - fractions)))
        return float(np.interp(self.disagreement, disagreements, fractions))


def simulate(world, generator, cost=1.0, learns=1.0, seeds=(0, 1, 2), rule_seeds=None):
    """The trainings of dense and of a rule, on one new test set."""
    luck, rule_seeds = world.luck, rule_seeds or seeds
    difficulty = sqrt(1 - luck) * generator.standard_normal(world.examples)
    of_seed = {seed: generator.standard_normal() for seed in sorted({*seeds, *rule_seeds})}

    def train(seed, budget, learns, cost):
        own = generator.standard_normal()
        effect = sqrt(world.shared) * of_seed[seed] + sqrt(1 - world.shared) * own
        skill = ndtri(np.clip(world.expected(budget * learns) + world.seed_effect * effect, 0, 1))
        right = difficulty + sqrt(luck) * generator.standard_normal(world.examples) < skill
        ratio = cost and cost * float(np.exp(world.cost_noise * generator.standard_normal()))
        epochs = range(1, 7) if budget == 1 else [6]
        scores = {e: float(ndtr(skill - 0.02 * (6 - e) ** 2 + own / 20 / e)) for e in epochs}
        return Training(
            seed,
            float(right.mean()),
            False,
            tuple(CurvePoint(budget * e / 2, -2 * float(np.log(s)), s) for e, s in scores.items()),
            budget=budget,
            steps=round(STEPS * budget),
            paired=(PairedStep(1, 1, ratio), PairedStep(2, 1, ratio)) if ratio else (),
            examples=_packed(right),
        )

    dense = tuple(train(seed, budget, 1, None) for budget in world.budgets for seed in seeds)
    rule = tuple(train(seed, at, learns, cost) for at in world.budgets for seed in rule_seeds)
    return dense, rule


def _packed(scores):
    """As `ExampleScores.of`, without its slow compression."""
    return ExampleScores(len(scores), zlib.compress(scores.astype("<f4").tobytes(), 1))
