"""One cell, from its settings to its record: check first, and measure only what is right."""

import os
import traceback
from collections.abc import Iterator
from dataclasses import replace

import regrad
from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import masked, secrets_of_environment
from regrad_bench.core.private_settings import secrets_in
from regrad_bench.errors import UserError
from regrad_bench.execution.environment import on_device
from regrad_bench.execution.identity.digests import digests_of
from regrad_bench.execution.job import Job, plugin_texts
from regrad_bench.execution.torch_state import check_threads, set_up_torch
from regrad_bench.measure.trainings import Trainings
from regrad_bench.plugins.loading import describe_error, file_of, threads_kept
from regrad_bench.plugins.methods import method_in_use
from regrad_bench.records import Environment, Layout, Record, Status
from regrad_bench.report.sharing import shareable_reason
from regrad_bench.treatments.catalog import build_treatment


def run_cell(job: Job, layout: Layout | None, known: Trainings, environment: Environment) -> Record:
    """Run a cell. An exception becomes its status, beside whatever was measured before it.

    `layout` and `known` are what earlier cells have found out.
    """
    set_up_torch(environment.threads)
    record = Record(job.cell, "ok", on_device(environment, job.cell.device), layout=layout)
    try:
        # Here and not in the command, since a file may be edited while a run is under way.
        with threads_kept():
            record = replace(record, digests=(digests := digests_of(job)))
        with method_in_use(job.cell.method, job.method):
            for further in _stages(record, job, known.made_by(job.cell, digests)):
                check_threads(environment.threads)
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
    if os.path.isdir(folder := typed_path(job.task.source)):  # noqa: PTH112 (never raises)
        reason = reason.replace(str(folder.resolve()), job.cell.data)
    for kind, text in job.plugins.items():
        if path := file_of(text):
            reason = reason.replace(path, file_of(plugin_texts(job.cell)[kind]) or "")
    return reason


def _stages(record: Record, job: Job, known: Trainings) -> Iterator[Record]:
    """The record as it stands after each stage."""
    with threads_kept():
        workload = job.workload()
    if job.task.has_layout:
        workload = replace(workload, layout=record.layout or workload.usual_layout())
        yield (record := replace(record, layout=workload.layout))
    treatment = build_treatment(job.rule)
    stages = treatment.stages if job.checked else treatment.unchecked_stages
    yield from stages(record, workload, job.measures, known)
