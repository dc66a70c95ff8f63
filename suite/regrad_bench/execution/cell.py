"""One cell, from its settings to its record: check first, and measure only what is right."""

import os
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import regrad
from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import masked, secrets_of_environment
from regrad_bench.core.private_settings import secrets_in
from regrad_bench.errors import UserError
from regrad_bench.execution.environment import on_device
from regrad_bench.execution.identity.digests import digests_of
from regrad_bench.execution.layouts import usual_layout
from regrad_bench.execution.planning import Job
from regrad_bench.measure.accuracy import measure_accuracy
from regrad_bench.measure.check import as_checked, with_check
from regrad_bench.measure.memory import measure_memory
from regrad_bench.measure.speed import measure_speed
from regrad_bench.measure.trainings import Trainings
from regrad_bench.papers.attack.stages import attack_stages
from regrad_bench.plugins.loading import describe_error, file_of
from regrad_bench.plugins.methods import method_in_use
from regrad_bench.records import Environment, Layout, Record, Status
from regrad_bench.report.sharing import shareable_reason
from regrad_bench.tasks.workload import Attach, set_up_torch
from regrad_bench.treatments.catalog import build_rule
from regrad_bench.treatments.dense import Dense
from regrad_bench.treatments.pruning.settings import Prune
from regrad_bench.treatments.pruning.stages import pruning_stages


def run_cell(job: Job, layout: Layout | None, known: Trainings, environment: Environment) -> Record:
    """Run a cell. An exception becomes its status, beside whatever was measured before it.

    `layout` and `known` are what earlier cells have found out.
    """
    set_up_torch(environment.threads)
    record = Record(job.cell, "ok", on_device(environment, job.cell.device), layout=layout)
    try:
        # Here and not in the command, since a file may be edited while a run is under way.
        record = replace(record, digests=(digests := digests_of(job)))
        with method_in_use(job.cell.method, job.method):
            for further in _stages(record, job, known.made_by(job.cell, digests)):
                record = further
    except regrad.Unsupported as error:
        return _ended(record, job, "unsupported", str(error))
    except UserError as error:
        return _ended(record, job, "error", str(error), error.__cause__)
    except Exception as error:
        return _ended(record, job, "error", describe_error(error), error)
    return record


def _ended(
    record: Record, job: Job, status: Status, reason: str, cause: BaseException | None = None
) -> Record:
    secrets = [*secrets_in(job.plugins.values()), *secrets_of_environment()]
    return replace(
        record,
        status=status,
        reason=shareable_reason(_as_labelled(reason, job), secrets),
        traceback=masked("".join(traceback.format_exception(cause)), secrets) if cause else None,
    )


def _as_labelled(reason: str, job: Job) -> str:
    """With the data's folder and each plug-in's file named as the cell names them."""
    if os.path.isdir(folder := typed_path(job.source)):  # noqa: PTH112 (never raises)
        reason = reason.replace(str(folder.resolve()), job.cell.data)
    for kind, text in job.plugins.items():
        if path := file_of(text):
            reason = reason.replace(path, file_of(str(getattr(job.cell, kind))) or "")
    return reason


def _stages(record: Record, job: Job, known: Trainings) -> Iterator[Record]:
    """The record as it stands after each stage."""
    if job.cell.attack:
        yield from attack_stages(record, job)
        return
    workload = job.workload()
    workload = replace(workload, layout=record.layout or usual_layout(workload))
    yield (record := replace(record, layout=workload.layout))

    rule = build_rule(job.rule)
    if isinstance(rule, Prune):
        yield from pruning_stages(record, job, workload, rule)
        return
    attach: Attach
    if isinstance(rule, Dense):  # torch's own gradients: there is no rule to check
        attach = rule.attach
    else:
        yield (record := with_check(record, workload.model(), workload.first_batch(), rule))
        if record.status == "wrong":
            return
        attach = partial(_attach_anew, record, job)

    if "speed" in job.measures:
        yield (record := replace(record, speed=measure_speed(workload, attach)))
    if "memory" in job.measures:
        yield (record := replace(record, memory=measure_memory(workload, attach)))
    if "accuracy" in job.measures:
        accuracy = measure_accuracy(workload, attach, known, record.environment.commit)
        yield replace(record, accuracy=accuracy)


def _attach_anew(record: Record, job: Job, model: torch.nn.Module) -> object:
    """A user's rule may keep state, which must not pass from the check or one seed to the next."""
    rule = build_rule(job.rule)
    assert isinstance(rule, regrad.Rule)
    return as_checked(record, rule)(model)
