"""One or more of the library's rules, or a user's, perhaps on top of a baseline."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import nn

import regrad
from regrad_bench.measure.check import as_checked, compiled_problem, with_check
from regrad_bench.measure.layers import Rules, bare, layers_by_rule, takes_any_module
from regrad_bench.measure.stages import measured
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.dense import Dense
from regrad_bench.treatments.treatment import Demands, Treatment


@dataclass(frozen=True)
class RuleTreatment(Treatment):
    # A user's rule may keep state, which must not pass from the check or one seed to the next.
    new_rules: Callable[[], Rules]
    baseline: Dense = field(default_factory=Dense)

    @property
    def demands(self) -> Demands:
        return Demands(any_module=any(map(takes_any_module, self.new_rules())))

    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        cell, baseline, rules = workload.cell, self.baseline, self.new_rules()
        model, batch = workload.model(baseline.prepare, modes=False), workload.first_batch()
        layers = layers_by_rule(rules, model, cell.layers, batch)
        record = with_check(record, model, batch, rules, layers, cell.autocast or baseline.autocast)
        del model, batch, rules
        yield record
        if record.status == "wrong":
            return

        def attach(model: nn.Module, skips: bool = True) -> None:
            baseline.prepare(model)
            as_checked(record, self.new_rules(), layers, skips)(model)
            baseline.wrap(model)

        whole = partial(attach, skips=False)  # two steps may skip different branches
        if (cell.compile or baseline.compile) and (problem := compiled_problem(workload, whole)):
            yield replace(record, status="wrong", reason=problem)
        else:
            yield from measured(record, workload, attach, measures, known)

    def unchecked_stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        cell, baseline = workload.cell, self.baseline
        model = workload.model(baseline.prepare, modes=False)
        layers = layers_by_rule(self.new_rules(), model, cell.layers, workload.first_batch())

        def attach(model: nn.Module) -> None:
            baseline.prepare(model)
            pairs = list(zip(map(bare, self.new_rules()), layers, strict=True))
            regrad.apply(model, pairs, method=cell.method)
            baseline.wrap(model)

        return measured(record, workload, attach, measures, known)
