"""Training to a test accuracy. A rule and its dense baseline differ in nothing but the rule."""

import math
from collections.abc import Sequence, Sized
from dataclasses import replace
from statistics import fmean, stdev

import torch
from torch import nn

from regrad_bench.core.progress import progress_bar
from regrad_bench.measure.denormals import denormals_flushed
from regrad_bench.measure.trainings import Trainings, baseline_of
from regrad_bench.records import Accuracy, Cell, CurvePoint, Scores, Training
from regrad_bench.tasks.optimizers import rate_schedule
from regrad_bench.tasks.workload import Attach, TrainingWorkload

FEWEST_POINTS = 6  # of a curve; a longer training gets one for each epoch


def measure_accuracy(
    workload: TrainingWorkload, attach: Attach, known: Trainings, commit: str | None
) -> Accuracy:
    """The scores of the dense baseline and of the rule. What is not yet `known` is trained."""

    def scores(cell: Cell, attach: Attach | None) -> Scores:
        trainings = []
        for seed in cell.recipe.seeds:
            training = known.find(cell, seed) or replace(
                train(workload, attach, seed), commit=commit
            )
            known.add(cell, training)
            trainings.append(training)
        return scores_of(trainings)

    cell = workload.cell
    steps = cell.recipe.epochs * workload.steps_per_epoch
    return Accuracy(scores(baseline_of(cell), None), scores(cell, attach), steps)


def scores_of(trainings: Sequence[Training]) -> Scores:
    accuracies = [training.test_accuracy for training in trainings]
    spread = stdev(accuracies) if len(accuracies) > 1 else None
    return Scores(fmean(accuracies), spread, tuple(trainings))


def train(workload: TrainingWorkload, attach: Attach | None, seed: int) -> Training:
    recipe = workload.cell.recipe
    model = workload.model(attach, seed)
    order = torch.Generator().manual_seed(seed)  # its own, or a random rule would shift it
    kind = "with the rule" if attach else "dense"
    return fit(workload, model, workload.optimizer(model), order, recipe.epochs, kind)


@denormals_flushed()
def fit(
    workload: TrainingWorkload,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    order: torch.Generator,
    epochs: int,
    kind: str,
) -> Training:
    """Train by the cell's recipe. `order` shuffles the data, and its seed is the training's."""
    data, recipe, seed = workload.data, workload.cell.recipe, order.initial_seed()
    # An epoch is shuffled when it is due, to spare memory. Augmenting draws after all shuffles.
    shuffles = order.clone_state()
    count = sum(len(workload.epoch(order)) for _ in range(epochs))
    steps = (indices for _ in range(epochs) for indices in workload.epoch(shuffles))
    schedule = rate_schedule(optimizer, recipe.lr, count)
    points = max(epochs, FEWEST_POINTS)
    point_steps = {math.ceil(count * point / points) for point in range(1, points + 1)}

    curve: list[CurvePoint] = []
    losses: list[float] = []
    best = test = -1.0
    label = f"training {kind}, seed {seed}"
    with progress_bar(steps, desc=label, total=count, unit="step", position=1, leave=False) as bar:
        for step, indices in enumerate(bar, start=1):
            batch = workload.batch(data.train, indices, order if recipe.augment else None)
            loss = batch.loss_of(model)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                return Training(seed, 0.0, diverged=True, curve=tuple(curve))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step in point_steps:
                epoch = epochs * step / count
                validation = evaluate(workload, model, data.validation)
                curve.append(CurvePoint(epoch, fmean(losses), validation))
                losses.clear()
                is_due = {"best": validation > best, "end": step == count}
                if is_due[recipe.test_at]:
                    best, test = validation, evaluate(workload, model, data.test)
    return Training(seed, test, diverged=False, curve=tuple(curve))


@torch.no_grad()
def evaluate(workload: TrainingWorkload, model: nn.Module, split: Sized) -> float:
    """The mean of the task's metric over a split."""
    model.eval()
    total = 0.0
    for indices in torch.arange(len(split)).split(workload.cell.batch):
        total += workload.batch(split, indices).metric_of(model).sum().item()
    model.train()
    return total / len(split)
