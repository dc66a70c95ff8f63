"""A run as the terminal shows it: a progress bar, a line for each cell, and tables of cells."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from regrad_bench.config.options import Options
from regrad_bench.core.privacy import secrets_of_environment
from regrad_bench.execution.error_log import log_traceback
from regrad_bench.execution.planning import Job
from regrad_bench.execution.runner import run_jobs
from regrad_bench.records import Environment, Record, append_record
from regrad_bench.report.labels import printable
from regrad_bench.report.sharing import shareable_reason
from regrad_bench.report.transfer import success_rate


def run_with_progress(
    jobs: Sequence[Job],
    environment: Environment,
    reused: Sequence[Record],
    folder: Path | None,
    options: Options | None = None,
    finished: Sequence[tuple[Job, Record]] = (),
) -> list[Record]:
    """Run the jobs. Each record is saved, if there is a folder, and shown as its cell ends."""
    records, secrets = [], secrets_of_environment()
    running = run_jobs(jobs, environment, reused, options=options, finished=finished, folder=folder)
    with closing(running), tqdm(running, total=len(jobs), unit="cell", disable=None) as bar:
        for record in bar:
            record = replace(record, reason=shareable_reason(record.reason, secrets))
            if folder:
                append_record(folder, record)
            records.append(record)
            line = f"[{len(records)}/{len(jobs)}] {describe(record)}"
            if record.traceback and (log := log_traceback(folder, record)):
                line += f" (details in {log})"
            tqdm.write(printable(line))
    return records


def describe(record: Record) -> str:
    cell = record.cell
    parts: list[str] = [record.status]
    if pruning := record.pruning:
        dense, last = pruning.dense, pruning.last
        parts.append(
            f"parameters {last.parameters / dense.parameters:.2f}×, "
            f"FLOPs {last.flops / dense.flops:.2f}×"
        )
    if speed := record.speed:
        parts.append(f"backward {speed.backward.median:.2f}×, step {speed.step.median:.2f}×")
    if memory := record.memory:
        parts.append(f"peak memory {memory.rule.peak_bytes / memory.dense.peak_bytes:.2f}×")
    if accuracy := record.accuracy:
        parts.append(f"accuracy {accuracy.rule.mean:.1%} (dense {accuracy.dense.mean:.1%})")
    if record.transfer and cell.attack:
        rates = (f"{success_rate(record, name):.0%} on {name}" for name in cell.attack.victims)
        parts.append(f"targeted success {', '.join(rates)}")
    if record.reason:
        parts.append(record.reason)
    return f"{cell.model}, batch {cell.batch}, {cell.rule}, {cell.shown_method}: {'; '.join(parts)}"


def check_table(records: Sequence[Record]) -> str:
    rows = [
        {
            "model": printable(record.cell.model),
            "batch": record.cell.batch,
            "rule": printable(str(record.cell.rule)),
            "method": printable(record.cell.shown_method),
            "status": record.status,
            "layers": len(record.check.layers) if record.check else None,
            "max_error": record.check.max_error if record.check else None,
        }
        for record in records
    ]
    return tabulate(rows, headers="keys", floatfmt=".1e")


def plan_table(done: Sequence[Job], left: Sequence[Job]) -> str:
    """A row for each cell. Beyond the main settings, it shows those in which the cells differ."""
    rows = [_plan_row(job, "done") for job in done] + [_plan_row(job, "to run") for job in left]
    main = ("state", "model", "data", "rule", "method", "batch", "measure")
    shown = [
        key
        for key in (rows[0] if rows else ())
        if key in main or any(row[key] != rows[0][key] for row in rows)
    ]
    texts = [
        ["" if row[key] is None else printable(str(row[key])) for key in shown] for row in rows
    ]
    return tabulate(texts, shown, disable_numparse=True)


def _plan_row(job: Job, state: str) -> dict[str, object]:
    cell, attack = job.cell, job.cell.attack
    return {
        "state": state,
        **{
            key: getattr(cell, key) for key in ("model", "data", "size", "device", "dtype", "batch")
        },
        "rule": str(cell.rule),
        "layers": ",".join(cell.layers),
        "method": cell.shown_method,
        **vars(cell.recipe),
        "seeds": len(cell.recipe.seeds),
        "victims": attack and ",".join(attack.victims),
        "iterations": attack and attack.iterations,
        "images": attack and attack.images,
        "measure": ",".join(sorted(job.measures)) or "check only",
    }


def tally(records: Sequence[Record]) -> str:
    """Such as `11 ok, 1 unsupported`."""
    statuses = Counter(record.status for record in records)
    return ", ".join(f"{number} {status}" for status, number in statuses.items())
