"""Train dense, then prune and retrain round by round, with one optimizer throughout."""

from dataclasses import dataclass, field, replace

import torch

import regrad
from regrad_bench.measure.accuracy import evaluate, fit
from regrad_bench.measure.workload import Workload, sgd
from regrad_bench.pruning.settings import Prune
from regrad_bench.records import Training


@dataclass
class History:
    """One seed. Once it has diverged, every later round scores 0 and has no plan."""

    trainings: list[Training]  # dense, then after each round; each curve continues the one before
    unretrained: list[Training] = field(default_factory=list)  # straight after each round's pruning
    plans: list[regrad.PruningPlan] = field(default_factory=list)


def prune_and_retrain(workload: Workload, prune: Prune, seed: int, commit: str | None) -> History:
    recipe = workload.cell.recipe
    model = workload.model(None, seed)
    optimizer, order = sgd(model, recipe.lr), torch.Generator().manual_seed(seed)

    def train(epochs: int, label: str) -> Training:
        training = fit(workload, model, optimizer, order, epochs, label)
        return replace(training, commit=commit)

    history = History([train(recipe.epochs, "dense")])
    for number in range(prune.rounds):
        last = pruned = history.trainings[-1]
        if not last.diverged:
            history.plans.append(prune.one_round(workload, model, optimizer))
            accuracy = evaluate(workload, model, workload.data.test)
            last = pruned = replace(last, test_accuracy=accuracy)
            if prune.retrain:
                more = train(prune.retrain, f"after round {number + 1}")
                start = recipe.epochs + number * prune.retrain
                curve = (replace(point, epoch=start + point.epoch) for point in more.curve)
                last = replace(more, curve=(*last.curve, *curve))
        history.unretrained.append(pruned)
        history.trainings.append(last)
    return history
