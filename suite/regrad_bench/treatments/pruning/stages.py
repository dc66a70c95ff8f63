"""A pruning cell: check, then each round beside the dense model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from regrad_bench.execution.planning import Job
from regrad_bench.measure.accuracy import scores_of
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.speed import measure_speed
from regrad_bench.records import Accuracy, Pruning, Record, Round, Scores, Size, Training
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.pruning.check import check_pruning
from regrad_bench.treatments.pruning.retraining import History, prune_and_retrain
from regrad_bench.treatments.pruning.settings import Prune


def pruning_stages(record: Record, job: Job, workload: Workload, prune: Prune) -> Iterator[Record]:
    """The record as it stands after each stage. Its own measures are those of the last round."""
    check, failure, plans = check_pruning(workload, prune)
    yield (record := replace(record, check=check))
    if failure is not None:
        yield replace(record, status="wrong", reason=failure)
        return

    histories = []
    if "accuracy" in job.measures:
        seeds, commit = job.cell.recipe.seeds, record.environment.commit
        histories = [prune_and_retrain(workload, prune, seed, commit) for seed in seeds]
        yield (record := replace(record, accuracy=_accuracy(workload, prune, histories)))
        # Ranked over the whole model, widths depend on the weights: measure the trained ones.
        plans = next((h.plans for h in histories if len(h.plans) == prune.rounds), plans)

    dense = size_of(workload, workload.model())
    rounds = []
    for number, plan in enumerate(plans):
        done = Round(
            size_of(workload, workload.model(plan.apply)),
            measure_speed(workload, plan.apply) if "speed" in job.measures else None,
            measure_memory(workload, plan.apply) if "memory" in job.measures else None,
            _scores([history.unretrained[number] for history in histories]),
            _scores([history.trainings[number + 1] for history in histories]),
        )
        rounds.append(done)
        yield (record := replace(record, pruning=Pruning(dense, tuple(rounds))))
    yield replace(record, speed=rounds[-1].speed, memory=rounds[-1].memory)


def size_of(workload: Workload, model: nn.Module) -> Size:
    images = workload.first_batch().images[:1]
    # With gradients on, or a transformer takes a fused path that the counter does not know.
    with FlopCounterMode(display=False) as counter:
        model.eval()(images)
    return Size(sum(p.numel() for p in model.parameters()), counter.get_total_flops())


def _scores(trainings: Sequence[Training]) -> Scores | None:
    return scores_of([replace(each, curve=()) for each in trainings]) if trainings else None


def _accuracy(workload: Workload, prune: Prune, histories: Sequence[History]) -> Accuracy:
    epochs = workload.cell.recipe.epochs + prune.rounds * prune.retrain
    return Accuracy(
        dense=scores_of([history.trainings[0] for history in histories]),
        rule=scores_of([history.trainings[-1] for history in histories]),
        steps=epochs * (len(workload.data.train) // workload.cell.batch),
    )
