"""One of the library's rules, or a user's."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from torch import nn

import regrad
from regrad_bench.measure.check import as_checked, with_check
from regrad_bench.measure.stages import measured
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.treatment import Treatment


@dataclass(frozen=True)
class RuleTreatment(Treatment):
    # A user's rule may keep state, which must not pass from the check or one seed to the next.
    new_rule: Callable[[], regrad.Rule]

    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        def attach(model: nn.Module) -> object:
            return as_checked(record, self.new_rule())(model)

        rule = self.new_rule()
        yield (record := with_check(record, workload.model(), workload.first_batch(), rule))
        if record.status != "wrong":
            yield from measured(record, workload, attach, measures, known)
