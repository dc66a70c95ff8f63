"""A pruning cell: check, then each round beside the dense model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn
from torch.optim import Optimizer
from torch.utils.flop_counter import FlopCounterMode

from regrad import PruningPlan
from regrad_bench.errors import UserError
from regrad_bench.measure.accuracy import accuracy_of, measure_accuracy, scores_of
from regrad_bench.measure.heap import on_another_heap
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.shrinking import Shrinking
from regrad_bench.measure.speed import measure_speed
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Accuracy, Pruning, Record, Round, Scores, Size, Training
from regrad_bench.tasks.classification import ImageWorkload
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.pruning.check import check_pruning
from regrad_bench.treatments.pruning.retraining import History, prune_and_retrain
from regrad_bench.treatments.pruning.settings import PruneSettings
from regrad_bench.treatments.treatment import Demands, Treatment


@dataclass(frozen=True)
class Prune(PruneSettings, Treatment):
    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        if not isinstance(workload, ImageWorkload):
            raise UserError(f"{workload.kind} takes a rule or a baseline, not prune.")
        return _stages(record, workload, measures, self, known)

    @property
    def demands(self) -> Demands:
        further = self.rounds * self.retrain if self.at is None else None
        return Demands(timings=self.rounds, further_epochs=further)


def _stages(
    record: Record,
    workload: ImageWorkload,
    measures: Collection[str],
    prune: PruneSettings,
    known: Trainings,
) -> Iterator[Record]:
    """The record as it stands after each stage. Its own measures are those of the last round."""
    check, failure, plans = on_another_heap(
        workload.cell.device, lambda: check_pruning(workload, prune)
    )
    yield (record := replace(record, check=check))
    if failure is not None:
        yield replace(record, status="wrong", reason=failure)
        return

    histories = []
    if "accuracy" in measures and prune.at is not None:
        fractions = [prune.at * (number + 1) / prune.rounds for number in range(prune.rounds)]
        made: list[PruningPlan] = []

        def shrink(model: nn.Module, optimizer: Optimizer) -> None:
            made.append(prune.one_round(workload, model, optimizer))

        shrinking = Shrinking(fractions, shrink)
        accuracy = measure_accuracy(workload, shrinking, known, record.environment.commit)
        yield (record := replace(record, accuracy=accuracy))
        # The trained widths, as below: those of the first training that went through every round.
        ends = (end for end, plan in enumerate(made, 1) if len(plan.rounds) == prune.rounds)
        plans = next((made[end - prune.rounds : end] for end in ends), plans)
    elif "accuracy" in measures:
        seeds, commit = workload.cell.recipe.seeds, record.environment.commit
        histories = [prune_and_retrain(workload, prune, seed, commit) for seed in seeds]
        yield (record := replace(record, accuracy=_accuracy(workload, prune, histories)))
        # Ranked over the whole model, widths depend on the weights: measure the trained ones.
        plans = next((h.plans for h in histories if len(h.plans) == prune.rounds), plans)

    dense = size_of(workload, workload.model())
    rounds = []
    for number, plan in enumerate(plans):
        done = Round(
            size_of(workload, workload.model(plan.apply)),
            measure_speed(workload, plan.apply) if "speed" in measures else None,
            measure_memory(workload, plan.apply) if "memory" in measures else None,
            _scores([history.unretrained[number] for history in histories]),
            _scores([history.trainings[number + 1] for history in histories]),
        )
        rounds.append(done)
        yield (record := replace(record, pruning=Pruning(dense, tuple(rounds))))
    memory = rounds[-1].memory
    if memory and prune.at:  # the first steps are the whole model's, and so is the peak
        memory = replace(memory, rule=memory.dense)
    yield replace(record, speed=rounds[-1].speed, memory=memory)


def size_of(workload: ImageWorkload, model: nn.Module) -> Size:
    images = workload.first_batch().images[:1]
    # With gradients on, or a transformer takes a fused path that the counter does not know.
    with FlopCounterMode(display=False) as counter:
        model.eval()(images)
    return Size(sum(p.numel() for p in model.parameters()), counter.get_total_flops())


def _scores(trainings: Sequence[Training]) -> Scores | None:
    return scores_of([replace(each, curve=()) for each in trainings]) if trainings else None


def _accuracy(
    workload: ImageWorkload, prune: PruneSettings, histories: Sequence[History]
) -> Accuracy:
    return accuracy_of(
        workload,
        dense=scores_of([history.trainings[0] for history in histories]),
        rule=scores_of([history.trainings[-1] for history in histories]),
        epochs=workload.cell.recipe.epochs + prune.rounds * prune.retrain,
    )
