"""About how long cells will take on this machine, from a few dense steps of each model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import torch

from regrad_bench.attack.stages import attack_inputs
from regrad_bench.attack.steps import attack_steps
from regrad_bench.data import load_data
from regrad_bench.jobs import Job
from regrad_bench.measure import speed, timing
from regrad_bench.measure.workload import Workload
from regrad_bench.pruning.settings import Prune
from regrad_bench.rule_specs import build_rule
from regrad_bench.trainings import twin_of

_SAMPLE_SECONDS = 0.2
_TIMED_STEPS = 2 * (speed.MIN_PAIRS + timing.WARM_UP_STEPS)


def estimate_seconds(jobs: Sequence[Job], finished: Sequence[Job] = ()) -> float:
    """Every step counts as a dense one. Data and weights are loaded, so a missing one shows now."""
    rates: dict[object, tuple[float, int]] = {}
    trained = {repr(twin_of(job.cell)) for job in finished if "accuracy" in job.measures}
    total = 0.0
    for job in jobs:
        cell, key = job.cell, (job.layout_key, job.cell.recipe.optimizer, job.weights)
        if key not in rates:
            rates[key] = _attack_rate(job) if cell.attack else _training_rate(job)
        seconds, steps = rates[key]
        rounds = cell.attack.iterations if cell.attack else 0
        if "accuracy" in job.measures:
            twin = repr(twin_of(cell))
            rounds = _own_epochs(job) + (twin not in trained) * cell.recipe.epochs
            trained.add(twin)
        total += seconds * steps * rounds * len(cell.recipe.seeds)
        if "speed" in job.measures:
            total += max(speed.SECONDS, seconds * _TIMED_STEPS)
    return total


def _own_epochs(job: Job) -> int:
    """Beyond those of the dense twin."""
    if isinstance(rule := build_rule(job.cell.rule), Prune):
        return rule.rounds * rule.retrain
    return 0 if job.cell.rule == twin_of(job.cell).rule else job.cell.recipe.epochs


def _training_rate(job: Job) -> tuple[float, int]:
    """The seconds of a step, and the steps of an epoch."""
    workload = Workload(job.cell, load_data(job.source, job.cell.size), "channels_last")
    return _seconds_of(speed.timed_step(workload)), len(workload.data.train) // job.cell.batch


def _attack_rate(job: Job) -> tuple[float, int]:
    """The seconds of an iteration on one batch, and the number of batches."""
    cell, (images, models) = job.cell, attack_inputs(job)
    pixels, targets = images.read(cell.size)[: cell.batch], images.targets[: cell.batch]
    steps = attack_steps(models[cell.model], pixels, targets, torch.Generator().manual_seed(0))
    return _seconds_of(partial(next, steps)), math.ceil(len(images.files) / cell.batch)


def _seconds_of(step: Callable[[], object]) -> float:
    step()
    start, count = perf_counter(), 0
    while (spent := perf_counter() - start) < _SAMPLE_SECONDS or not count:
        step()
        count += 1
    return spent / count
