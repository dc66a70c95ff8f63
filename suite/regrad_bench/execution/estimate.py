"""About how long cells will take on this machine, from a few dense steps of each model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch

from regrad_bench.errors import UserError
from regrad_bench.execution.isolation import isolated
from regrad_bench.execution.layouts import usual_layout
from regrad_bench.execution.planning import Job
from regrad_bench.measure import speed
from regrad_bench.measure.trainings import baseline_of
from regrad_bench.papers.attack.images import TargetedImages
from regrad_bench.papers.attack.pretrained import Pretrained
from regrad_bench.papers.attack.stages import attack_inputs
from regrad_bench.papers.attack.steps import attack_steps

_SAMPLE_SECONDS = 0.2
_TIMED_STEPS = 2 * speed.MIN_TRIALS * (speed.MIN_PAIRS + 1)  # with one to warm up
_CHECK_STEPS = 20  # the check replays each layer in float64

_Attacked = dict[object, tuple[TargetedImages, Pretrained]]


def estimate_seconds(jobs: Sequence[Job], finished: Sequence[Job] = ()) -> float:
    """Every step counts as a dense one. Data and weights are loaded, so a missing one shows now."""
    rates: dict[object, tuple[float, int]] = {}
    attacked: _Attacked = {}
    trained = {repr(baseline_of(job.cell)) for job in finished if "accuracy" in job.measures}
    total = 0.0
    for job in jobs:
        cell, key = job.cell, (job.layout_key, job.cell.recipe.optimizer, job.weights)
        if key not in rates:
            threads, plugin = torch.get_num_threads(), job.dense_plugin
            rates[key] = isolated(plugin, _rate, job, {} if plugin else attacked, threads)
        seconds, steps = rates[key]
        rounds = cell.attack.iterations if cell.attack and "transfer" in job.measures else 0
        if "accuracy" in job.measures:
            baseline = repr(baseline_of(cell))
            rounds = _own_epochs(job) + (baseline not in trained) * cell.recipe.epochs
            trained.add(baseline)
        # Beside a training, the check is nothing.
        total += seconds * (steps * rounds * len(cell.recipe.seeds) or _CHECK_STEPS)
        if "speed" in job.measures:
            total += _timings(job) * max(speed.MOST_SECONDS, seconds * _TIMED_STEPS)
    return total


def _timings(job: Job) -> int:
    return job.pruning.rounds if job.pruning else 1


def _own_epochs(job: Job) -> int:
    """Beyond those of the dense baseline."""
    if job.pruning:
        return job.pruning.rounds * job.pruning.retrain
    return 0 if job.cell.rule == baseline_of(job.cell).rule else job.cell.recipe.epochs


def _rate(job: Job, attacked: _Attacked, threads: int) -> tuple[float, int]:
    torch.set_num_threads(threads)
    try:
        return _attack_rate(job, attacked) if job.cell.attack else _training_rate(job)
    except UserError:
        raise
    except Exception as error:  # in the user's own model, perhaps
        raise UserError(
            f"{job.cell.model} cannot take a dense step on {job.cell.data}: "
            f"{type(error).__name__}: {error}"
        ) from error


def _training_rate(job: Job) -> tuple[float, int]:
    """The seconds of a step, and the steps of an epoch."""
    workload = job.workload()
    workload = replace(workload, layout=usual_layout(workload))
    return _seconds_of(speed.timed_step(workload)), len(workload.data.train) // job.cell.batch


def _attack_rate(job: Job, attacked: _Attacked) -> tuple[float, int]:
    """The seconds of an iteration on one batch, and the number of batches."""
    cell = job.cell
    key = job.source, job.weights, cell.device, cell.dtype, cell.attack and cell.attack.images
    if key not in attacked:  # once for all sizes and batches; the victims are not kept
        images, models = attack_inputs(job)
        attacked[key] = images, models[cell.model]
    images, model = attacked[key]
    pixels, targets = images.read(cell.size)[: cell.batch], images.targets[: cell.batch]
    steps = attack_steps(model, pixels, targets, torch.Generator().manual_seed(0))
    return _seconds_of(partial(next, steps)), math.ceil(len(images.files) / cell.batch)


def _seconds_of(step: Callable[[], object]) -> float:
    step()
    start, count = perf_counter(), 0
    while (spent := perf_counter() - start) < _SAMPLE_SECONDS or not count:
        step()
        count += 1
    return spent / count
