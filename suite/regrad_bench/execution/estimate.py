"""About how long cells will take on this machine, from a few dense steps of each model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch

from regrad_bench.errors import UserError
from regrad_bench.execution.isolation import isolated
from regrad_bench.execution.job import Job
from regrad_bench.measure import speed
from regrad_bench.measure.accuracy import epochs_of
from regrad_bench.measure.trainings import baseline_of
from regrad_bench.records import MIN_TRIALS

_SAMPLE_SECONDS = 0.2
_CHECK_STEPS = 20  # the check replays each layer in float64


def estimate_seconds(jobs: Sequence[Job], finished: Sequence[Job] = ()) -> float:
    """Every step counts as a dense one. Data and weights are loaded, so a missing one shows now."""
    rates: dict[object, tuple[float, int]] = {}
    trained = {repr(baseline_of(job.cell)) for job in finished if "accuracy" in job.measures}
    total = 0.0
    for job in jobs:
        cell = job.cell
        key = job.layout_key, cell.recipe.optimizer, cell.per_class, job.task
        if key not in rates:
            rates[key] = isolated(job.task.plugin, _rate, job, torch.get_num_threads())
        seconds, steps = rates[key]
        rounds: float = job.task.own_epochs(job.measures) * len(cell.recipe.seeds)
        if "accuracy" in job.measures:
            baseline = repr(baseline_of(cell))
            rounds = _own_epochs(job) + (baseline not in trained) * epochs_of(cell.recipe)
            trained.add(baseline)
        # Beside a training, the check is nothing.
        total += seconds * (steps * rounds or _CHECK_STEPS)
        if "speed" in job.measures:
            total += job.demands.timings * _timing_seconds(seconds, cell.trials)
    return total


def _timing_seconds(step: float, trials: int | None) -> float:
    trial = max(speed.TRIAL_SECONDS, step * speed.TRIAL_STEPS)
    return trials * trial if trials else max(speed.MOST_SECONDS, MIN_TRIALS * trial)


def _own_epochs(job: Job) -> float:
    """Beyond those of the dense baseline."""
    if job.demands.further_epochs is not None:
        return job.demands.further_epochs * len(job.cell.recipe.seeds)
    return 0 if job.cell.rule == baseline_of(job.cell).rule else epochs_of(job.cell.recipe)


def _rate(job: Job, threads: int) -> tuple[float, int]:
    """The seconds of a step, and the steps of an epoch."""
    torch.set_num_threads(threads)
    try:
        workload = job.workload()
        if job.task.has_layout:
            workload = replace(workload, layout=workload.usual_layout())
        return _seconds_of(workload.dense_step()), workload.steps_per_epoch
    except UserError:
        raise
    except Exception as error:  # in the user's own model, perhaps
        raise UserError(
            f"{job.cell.model} cannot take a dense step on {job.cell.data}: "
            f"{type(error).__name__}: {error}"
        ) from error


def _seconds_of(step: Callable[[], object]) -> float:
    step()
    start, count = perf_counter(), 0
    while (spent := perf_counter() - start) < _SAMPLE_SECONDS or not count:
        step()
        count += 1
    return spent / count
