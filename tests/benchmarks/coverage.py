"""How often the 95% interval of the speed-up to accuracy covers a known truth.

    python tests/benchmarks/coverage.py [RUN] [--draws 100]

RUN holds dense trainings of six seeds at several budgets. The noise is then taken from each such
record, and its seeds are set against each other. Exits with 1 if under 90% of any case cover.
"""

import argparse
import sys
from itertools import combinations
from math import inf, log, sqrt
from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from regrad_bench.records import read_records
from regrad_bench.report.stats.curves import all_budgets, by_budget
from regrad_bench.report.stats.to_accuracy import speedup_to_accuracy

sys.path.insert(0, str(Path(__file__).parents[1]))
from simulated_curves import RULES, World, simulate


def coverage(draws, world=None):
    """Print a row for each rule, and say whether all of them pass."""
    rows = []
    for number, (name, (cost, learns)) in enumerate(RULES.items()):
        generator, truth = np.random.default_rng(number), learns / cost
        worlds = [world or World.random(generator) for _ in range(draws)]
        found = [speedup_to_accuracy(*simulate(each, generator, cost, learns)) for each in worlds]
        read = [each for each in found if each.value]
        widths = [each.high / each.low if each.low else inf for each in read]
        low, median, high = np.quantile([each.value for each in read], [0.025, 0.5, 0.975])
        rows.append(
            {
                "true speed-up": name,
                f"cover, of {draws}": sum(each.low <= truth <= each.high for each in read),
                "exclude 1": sum(not each.low <= 1 <= each.high for each in read),
                "open-ended": widths.count(inf),
                "median estimate": median,
                "median high ÷ low": np.median(widths),
                "that of 95% of estimates": high / low,
            }
        )
    print(tabulate(rows, "keys", floatfmt=".2f"))
    return all(row[f"cover, of {draws}"] >= 0.9 * draws for row in rows)


def world_of(trainings):
    """The noise of real dense trainings. Dense steps are not timed, so that of the cost stays."""
    points = by_budget(trainings)
    right = np.array([each.examples.values for each in points[1]])
    disagreement = fmean(float(np.mean(a != b)) for a, b in combinations(right, 2))
    scores = np.array([[each.test_accuracy for each in point] for point in points.values()])
    covariance = np.cov(scores)
    variance = max(covariance.diagonal().mean() - disagreement / 2 / right.shape[1], 1e-12)
    shared = covariance[np.triu_indices(len(points), 1)].mean() / variance
    half = np.interp(log(0.5), np.log(list(points)), scores.mean(1))
    return World(
        accuracy=float(right.mean()),
        halving=float(right.mean() - half),
        disagreement=disagreement,
        seed_effect=sqrt(variance),
        shared=float(np.clip(shared, 0, 1)),
        examples=right.shape[1],
        budgets=tuple(points),
    )


def dense_against_dense(trainings):
    """Print the ten ways to halve the first six seeds; the first is 0-2 against 3-5."""
    seeds = sorted({each.seed for each in trainings})[:6]
    rows = []
    for others in combinations(seeds[1:], 2):
        ours = [seeds[0], *others]
        halves = ours, [seed for seed in seeds if seed not in ours]
        sides = (tuple(each for each in trainings if each.seed in half) for half in halves)
        found = speedup_to_accuracy(*sides)
        covers = found.problem or ("yes" if found.low <= 1 <= found.high else "no")
        rows.append([*map(str, halves), found.value, found.low, found.high, covers])
    print(
        tabulate(rows, ["seeds", "against", "speed-up", "low", "high", "covers 1"], floatfmt=".2f")
    )
    print(f"{sum(row[-1] == 'yes' for row in rows)} of {len(rows)} cover 1.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    arguments = parser.parse_args()
    if not arguments.run:
        return coverage(arguments.draws)
    baselines = {
        all_budgets(accuracy.dense): record.cell.task or record.cell.model
        for record in read_records(arguments.run)
        if (accuracy := record.accuracy)
        and accuracy.metric == "accuracy"
        and len(accuracy.dense.trainings) >= 6
        and accuracy.dense.other_budgets
    }
    if not baselines:
        parser.error(f"{arguments.run} has no accuracy of six seeds at several budgets.")
    passed = True
    for trainings, name in baselines.items():
        print(f"\n{name}: {(world := world_of(trainings))}\n")
        passed &= coverage(arguments.draws, world)
        print()
        dense_against_dense(trainings)
    return passed


if __name__ == "__main__":
    sys.exit(not main())
