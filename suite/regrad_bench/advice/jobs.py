"""A model that flags name. Each cell gets a process of its own, as in `regrad bench`."""

from dataclasses import replace

from regrad_bench.advice.candidates import TakenLayers, taken_layers
from regrad_bench.advice.search import Screening
from regrad_bench.config.options import Options
from regrad_bench.execution.calls import Calls
from regrad_bench.execution.environment import describe_environment
from regrad_bench.execution.isolation import isolated, worker
from regrad_bench.execution.job import Job
from regrad_bench.records import Cell, Record, RuleSpec


class JobScreening(Screening):
    def __init__(self, job: Job, options: Options) -> None:
        self.cell, self._job = job.cell, job
        environment = describe_environment("", options.threads)
        self._calls = Calls([], environment, replace(options, layout="contiguous"), (), ())

    def run(self, cell: Cell, measures: frozenset[str], checked: bool = False) -> Record:
        job = replace(self._job, cell=cell, measures=measures, checked=checked)
        return self._calls.record(job, self._calls.for_cell(job).run_in(worker))

    def layers_of(self, rule: RuleSpec) -> TakenLayers:
        return isolated(self._job.task.plugin, _layers_of, self._job, rule)


def _layers_of(job: Job, rule: RuleSpec) -> TakenLayers:
    return taken_layers(rule, job.workload())
