"""One cell, from its settings to its record: check first, and measure only what is right."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch

import regrad
from regrad_bench.data import Data, resolve_data
from regrad_bench.environment import on_device
from regrad_bench.errors import UserError
from regrad_bench.jobs import Job
from regrad_bench.measure.accuracy import measure_accuracy
from regrad_bench.measure.check import check_method
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.speed import faster_layout, measure_speed
from regrad_bench.measure.workload import Attach, Workload
from regrad_bench.peers import Dense
from regrad_bench.pruning.settings import Prune
from regrad_bench.pruning.stages import pruning_stages
from regrad_bench.records import Environment, Layout, Record
from regrad_bench.rule_specs import build_rule
from regrad_bench.trainings import Trainings


def run_cell(job: Job, layout: Layout | None, known: Trainings, environment: Environment) -> Record:
    """Run a cell. An exception becomes its status, beside whatever was measured before it.

    `layout` and `known` are what earlier cells have found out.
    """
    torch.set_num_threads(environment.threads)
    torch.backends.cudnn.benchmark = True  # before any convolution: cuDNN keeps its first choice
    record = Record(job.cell, "ok", on_device(environment, job.cell.device), layout=layout)
    try:
        for further in _stages(record, job, known):
            record = further
    except regrad.Unsupported as error:
        return replace(record, status="unsupported", reason=str(error))
    except UserError as error:
        return replace(record, status="error", reason=str(error))
    except Exception as error:
        return replace(record, status="error", reason=f"{type(error).__name__}: {error}")
    return record


def _stages(record: Record, job: Job, known: Trainings) -> Iterator[Record]:
    """The record as it stands after each stage."""
    workload = Workload(job.cell, _load(job.source, job.cell.size))
    workload = replace(workload, layout=record.layout or faster_layout(workload))
    yield (record := replace(record, layout=workload.layout))

    rule = build_rule(job.cell.rule)
    if isinstance(rule, Prune):
        yield from pruning_stages(record, job, workload, rule)
        return
    attach: Attach
    if isinstance(rule, Dense):  # torch's own gradients: there is no rule to check
        attach = rule.attach
    else:
        check, failure = check_method(workload, rule)
        methods = {layer.name: layer.method for layer in check.layers}
        yield (record := replace(record, check=check, methods=methods))
        if failure is not None:
            yield replace(record, status="wrong", reason=failure)
            return
        # Naming each layer's method keeps `auto` from measuring a choice that was never checked.
        attach = partial(regrad.apply, rule=rule, layers=list(methods), method=methods)

    if "speed" in job.measures:
        yield (record := replace(record, speed=measure_speed(workload, attach)))
    if "memory" in job.measures:
        yield (record := replace(record, memory=measure_memory(workload, attach)))
    if "accuracy" in job.measures:
        accuracy = measure_accuracy(workload, attach, known, record.environment.commit)
        yield replace(record, accuracy=accuracy)


@lru_cache(maxsize=1)
def _load(source: str, size: int) -> Data:
    return resolve_data(source).load(size)
