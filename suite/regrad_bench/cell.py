"""One cell, from its settings to its record: check first, and measure only what is right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch

import regrad
from regrad_bench.data import Data, resolve_data
from regrad_bench.errors import UserError
from regrad_bench.jobs import Job
from regrad_bench.measure.accuracy import measure_accuracy
from regrad_bench.measure.check import check_method
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.speed import faster_layout, measure_speed
from regrad_bench.measure.workload import Workload
from regrad_bench.records import Environment, Layout, Record, Scores
from regrad_bench.rule_specs import build_rule


@dataclass(frozen=True)
class Twin:
    """What earlier cells of the run have found out about a cell's dense twin."""

    layout: Layout | None = None
    scores: Scores | None = None

    def updated(self, record: Record) -> "Twin":
        scores = record.accuracy.dense if record.accuracy else self.scores
        return Twin(record.layout or self.layout, scores)


def run_cell(job: Job, twin: Twin, environment: Environment) -> Record:
    """Run a cell. An exception becomes its status, beside whatever was measured before it."""
    torch.set_num_threads(environment.threads)
    record = Record(job.cell, "ok", environment)
    try:
        for further in _stages(record, job, twin):
            record = further
    except regrad.Unsupported as error:
        return replace(record, status="unsupported", reason=str(error))
    except UserError as error:
        return replace(record, status="error", reason=str(error))
    except Exception as error:
        return replace(record, status="error", reason=f"{type(error).__name__}: {error}")
    return record


def _stages(record: Record, job: Job, twin: Twin) -> Iterator[Record]:
    """The record as it stands after each stage."""
    workload = Workload(job.cell, _load(job.source, job.cell.size))
    workload = replace(workload, layout=twin.layout or faster_layout(workload))
    yield (record := replace(record, layout=workload.layout))

    check, failure = check_method(workload)
    methods = {layer.name: layer.method for layer in check.layers}
    yield (record := replace(record, check=check, methods=methods))
    if failure is not None:
        yield replace(record, status="wrong", reason=failure)
        return

    # Naming each layer's method keeps `auto` from measuring a choice that was never checked.
    rule = build_rule(job.cell.rule)
    attach = partial(regrad.apply, rule=rule, layers=list(methods), method=methods)
    if "speed" in job.measures:
        yield (record := replace(record, speed=measure_speed(workload, attach)))
    if "memory" in job.measures:
        yield (record := replace(record, memory=measure_memory(workload, attach)))
    if "accuracy" in job.measures:
        yield replace(record, accuracy=measure_accuracy(workload, attach, twin.scores))


@lru_cache(maxsize=1)
def _load(source: str, size: int) -> Data:
    return resolve_data(source).load(size)
