"""Training to a test accuracy. A rule and its dense baseline differ in nothing but the rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from regrad_bench.measure.training import Variant, train
from regrad_bench.measure.trainings import Trainings, baseline_of
from regrad_bench.records import Accuracy, Cell, Recipe, Scores, Training
from regrad_bench.tasks.workload import Attach, Metric, TrainingWorkload


def measure_accuracy(
    workload: TrainingWorkload, attach: Attach, known: Trainings, commit: str | None
) -> Accuracy:
    """The scores of the dense baseline and of the rule. What is not yet `known` is trained."""

    def scores(cell: Cell, attach: Attach | None) -> Scores:
        def trained(variant: Variant) -> Training:
            if (training := known.find(cell, variant)) is None:
                training = replace(train(workload, attach, variant), commit=commit)
                known.keep(cell, training)
            return training

        return tuned_curve(cell.recipe, workload.metric, trained)

    cell = workload.cell
    dense, rule = scores(baseline_of(cell), None), scores(cell, attach)
    return accuracy_of(workload, dense, rule, cell.recipe.epochs)


def accuracy_of(workload: TrainingWorkload, dense: Scores, rule: Scores, epochs: int) -> Accuracy:
    steps = epochs * workload.steps_per_epoch
    return Accuracy(dense, rule, steps, len(workload.data.test), *workload.metric)


def search_of(recipe: Recipe) -> list[Variant]:
    """One seed tries each rate, at the largest budget below 1 if there is one."""
    budget = max((each for each in recipe.budgets if each < 1), default=1.0)
    return [Variant(recipe.seeds[0], budget, factor) for factor in (1.0, *recipe.tune)]


def tuned_curve(recipe: Recipe, metric: Metric, trained: Callable[[Variant], Training]) -> Scores:
    """Every seed at every budget, at the rate that does best on the validation split."""

    def merit(training: Training) -> tuple[bool, float]:
        if training.diverged:
            return False, 0
        merits = [metric.merit(point.validation_accuracy) for point in training.curve]
        return True, max(merits) if recipe.test_at == "best" else merits[-1]

    tried = [trained(variant) for variant in search_of(recipe)]
    chosen = max(tried, key=merit).rate_factor
    curve = [
        trained(Variant(seed, budget, chosen)) for seed in recipe.seeds for budget in recipe.budgets
    ]
    return replace(
        scores_of([training for training in curve if training.budget == 1]),
        other_budgets=tuple(training for training in curve if training.budget != 1),
        other_rates=tuple(training for training in tried if training.rate_factor != chosen),
    )


def epochs_of(recipe: Recipe) -> float:
    """All that one side trains for."""
    lost = sum(variant.budget for variant in search_of(recipe)[1:])
    return recipe.epochs * (len(recipe.seeds) * sum(recipe.budgets) + lost)


def scores_of(trainings: Sequence[Training]) -> Scores:
    accuracies = [training.test_accuracy for training in trainings]
    spread = stdev(accuracies) if len(accuracies) > 1 else None
    return Scores(fmean(accuracies), spread, tuple(trainings))
