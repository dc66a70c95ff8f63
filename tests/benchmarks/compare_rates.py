"""How often does `regrad compare` fail the same code, and how often a step that is 10% slower?

It times nothing: it replays the runs of results/calibration, and simulates grids of many cells.
"""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from tabulate import tabulate

from regrad_bench import records as r
from regrad_bench.compare import Verdict, compare_runs
from regrad_bench.compare.repeats import pool

RESULTS = Path(__file__).parents[2] / "results"
TIMED = next(record for record in r.read_records(RESULTS / "tour") if record.speed)
TOLERANCE, SLOWDOWN = 0.05, 0.1
# A simulated speed-up scatters by about 4%, as the calibration's do. Part of that hits a whole run.
RUN_NOISE, CELL_NOISE, TAILS = 0.02, 0.027, 5  # the last: the freedom of Student's distribution
SEEDS, SEED_NOISE = 3, 0.01


def calibration_runs() -> list[tuple[list[float], list[float]]]:
    """The step's speed-ups without and with the slowdown, for each calibration."""
    text = (RESULTS / "calibration" / "output.txt").read_text("utf-8")
    lines = re.findall(r"^Step speed-ups of .*: (.*)$", text, re.MULTILINE)
    speedups = [list(map(float, line.split(", "))) for line in lines]
    return list(zip(speedups[::2], speedups[1::2], strict=True))


def cell(number: int, step: float, backward: float, accuracy: r.Accuracy | None = None) -> r.Record:
    step_up, backward_up = (r.Speedup(s, s / 1.017, s * 1.017) for s in (step, backward))
    speed = replace(TIMED.speed, step=step_up, backward=backward_up)
    return replace(TIMED, cell=replace(TIMED.cell, batch=number), speed=speed, accuracy=accuracy)


def fails(a: list[list[r.Record]], b: list[list[r.Record]]) -> bool:
    return bool(compare_runs(pool(a), pool(b), TOLERANCE).count(Verdict.WORSE, Verdict.MISSING))


def replayed(clean: list[float], slow: list[float], repeats: int, trials: int) -> list[float]:
    """The fraction that fails of the same code, and of slowed code. No run is on both sides."""
    random = np.random.default_rng(0)

    def compared(before: np.ndarray, after: np.ndarray) -> bool:
        # Only the step's speed-ups were kept, so they stand for backward's too.
        return fails(*([[cell(0, step, step)] for step in side] for side in (before, after)))

    def draw(runs: list[float], count: int) -> np.ndarray:
        return random.choice(runs, count, replace=False)

    alike = (np.split(draw((clean, slow)[n % 2], 2 * repeats), 2) for n in range(trials))
    differing = ((draw(clean, repeats), draw(slow, repeats)) for _ in range(trials))
    return [fmean(compared(*sides) for sides in kind) for kind in (alike, differing)]


def simulated(cells: int, repeats: int, slowed: int, trials: int) -> float:
    """The fraction that fails. Every cell is timed and trained; the first `slowed` are slower."""
    random = np.random.default_rng(0)

    def scores() -> r.Scores:
        values = random.normal(0.8, SEED_NOISE, SEEDS).tolist()
        trainings = tuple(r.Training(seed, value, False, ()) for seed, value in enumerate(values))
        return r.Scores(fmean(values), stdev(values), trainings)

    def run(slowed: int) -> list[r.Record]:
        logs = random.normal(0, RUN_NOISE) + CELL_NOISE * random.standard_t(TAILS, cells)
        logs[:slowed] -= np.log1p(SLOWDOWN)
        # Backward is half of the step, so its share of any change is twice as large.
        backward = 2 * logs + random.normal(0, CELL_NOISE, cells)
        dense, pairs = scores(), enumerate(zip(np.exp(logs), np.exp(backward), strict=True))
        return [cell(number, *pair, r.Accuracy(dense, scores())) for number, pair in pairs]

    return fmean(
        fails([run(0) for _ in range(repeats)], [run(slowed) for _ in range(repeats)])
        for _ in range(trials)
    )


def main() -> None:
    def show(title: str, header: list[str], rows: list[list[object]]) -> None:
        print(f"{title}\n{tabulate(rows, header, floatfmt='.1%')}\n", flush=True)

    rows = [
        [number, repeats, *replayed(clean, slow, repeats, trials=1000)]
        for number, (clean, slow) in enumerate(calibration_runs(), start=1)
        for repeats in (1, 2, 3, 5, 7)
    ]
    header = ["calibration", "runs a side", "same code", "slowed"]
    show("Share that fails, of 1,000 draws from the calibration's runs", header, rows)
    rows = [
        [cells, repeats, simulated(cells, repeats, 0, trials=200)]
        + [simulated(cells, repeats, slowed, trials=50) for slowed in (1, cells)]
        for cells, repeats in ((15, 1), (15, 3), (15, 5), (15, 10), (50, 5))
    ]
    header = ["cells", "runs a side", "same code", "one cell slowed", "all slowed"]
    show("Share that fails, of 200 simulated grids of the same code and 50 slowed", header, rows)


if __name__ == "__main__":
    main()
