"""Train dense, then prune and retrain round by round, with one optimizer throughout."""

from dataclasses import dataclass, field, replace

import torch
from torch import nn

import regrad
from regrad_bench.measure.training import evaluate, fit, mean_of
from regrad_bench.records import ExampleScores, Training
from regrad_bench.tasks.classification import ImageWorkload
from regrad_bench.treatments.pruning.settings import PruneSettings

# What follows the dense training must not draw the numbers that made the initial weights.
_SEED_OFFSET = 2**31


@dataclass
class History:
    """One seed. Once it has diverged, every later round scores 0 and has no plan."""

    trainings: list[Training]  # dense, then after each round; each curve continues the one before
    unretrained: list[Training] = field(default_factory=list)  # straight after each round's pruning
    plans: list[regrad.PruningPlan] = field(default_factory=list)


@dataclass
class _Learner:
    """All that a training needs to go on."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    order: torch.Generator

    def train(
        self, workload: ImageWorkload, epochs: int, label: str, commit: str | None
    ) -> Training:
        training = fit(
            workload, self.model, self.optimizer, self.order, epochs, f"training {label}"
        )
        return replace(training, commit=commit)

    def forget(self) -> None:
        for module in self.model.modules():
            if reset := getattr(module, "reset_parameters", None):
                reset()
        self.optimizer.state.clear()


def prune_and_retrain(
    workload: ImageWorkload, prune: PruneSettings, seed: int, commit: str | None
) -> History:
    recipe = workload.cell.recipe
    model = workload.model(None, seed)
    learner = _Learner(model, workload.optimizer(model), torch.Generator().manual_seed(seed))
    dense = learner.train(workload, recipe.epochs, "dense", commit)
    torch.manual_seed(seed + _SEED_OFFSET)
    history = History([dense])
    for number in range(prune.rounds):
        last = pruned = history.trainings[-1]
        if not last.diverged:
            history.plans.append(prune.one_round(workload, learner.model, learner.optimizer))
            if prune.reinit:
                learner.forget()
            scores = evaluate(workload, learner.model, workload.data.test)
            examples = ExampleScores.of(scores.tolist())
            last = pruned = replace(last, test_accuracy=mean_of(scores), examples=examples)
            if prune.retrain:
                more = learner.train(workload, prune.retrain, f"after round {number + 1}", commit)
                start = recipe.epochs + number * prune.retrain
                curve = (replace(point, epoch=start + point.epoch) for point in more.curve)
                last = replace(more, curve=(*last.curve, *curve))
        history.unretrained.append(pruned)
        history.trainings.append(last)
    return history
