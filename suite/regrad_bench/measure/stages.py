"""The measures that a cell asks for, of a treatment that is attached to a fresh model."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from regrad_bench.measure.accuracy import measure_accuracy
from regrad_bench.measure.gradient_error import measure_gradient_error
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.speed import measure_speed
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks.workload import Attach, TrainingWorkload, Workload


def measured(
    record: Record, workload: Workload, attach: Attach, measures: Collection[str], known: Trainings
) -> Iterator[Record]:
    """The record as it stands after each."""
    if "speed" in measures:
        yield (record := replace(record, speed=measure_speed(workload, attach)))
    if "memory" in measures:
        yield (record := replace(record, memory=measure_memory(workload, attach)))
    if "gradient_error" in measures:
        yield (record := replace(record, gradient_error=measure_gradient_error(workload, attach)))
    if "accuracy" in measures:
        assert isinstance(workload, TrainingWorkload)  # or `TaskSpec.measures` would not have it
        accuracy = measure_accuracy(workload, attach, known, record.environment.commit)
        yield (record := replace(record, accuracy=accuracy))
    yield from workload.own_measures(record, attach, measures)
