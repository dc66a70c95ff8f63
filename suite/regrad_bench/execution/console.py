"""A run as the terminal shows it: a progress bar, a line for each cell, and a dry run's table."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from regrad_bench.config.options import Options
from regrad_bench.core.privacy import secrets_of_environment
from regrad_bench.core.progress import progress_bar
from regrad_bench.execution.error_log import log_traceback
from regrad_bench.execution.job import Job
from regrad_bench.execution.progress_log import PROGRESS_FILE, relayed
from regrad_bench.execution.runner import run_jobs
from regrad_bench.records import Environment, Record, append_record
from regrad_bench.report.labels import printable
from regrad_bench.report.sharing import shareable_reason
from regrad_bench.report.terminal import describe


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
    with (
        progress_bar(running, total=len(jobs), unit="cell") as bar,
        ExitStack() as relay,
        closing(running),
    ):
        if folder and (not sys.stderr.isatty() or (options and options.fans_out)):
            relay.enter_context(
                relayed(folder / PROGRESS_FILE, lambda line: bar.write(printable(line), sys.stderr))
            )
        for record in bar:
            record = replace(record, reason=shareable_reason(record.reason, secrets))
            if folder:
                append_record(folder, record)
            records.append(record)
            line = f"[{len(records)}/{len(jobs)}] {describe(record)}"
            if record.traceback and (log := log_traceback(folder, record)):
                line += f" (details in {log})"
            bar.write(printable(line))
    return records


def plan_table(done: Sequence[Job], left: Sequence[Job]) -> str:
    """A row for each cell. Beyond the main settings, it shows those in which the cells differ."""
    from tabulate import tabulate

    rows = [_plan_row(job, "done") for job in done] + [_plan_row(job, "to run") for job in left]
    main = ("state", "model", "data", "rule", "method", "batch", "measure")
    shown = [
        key
        for key in dict.fromkeys(key for row in rows for key in row)
        if key in main or any(row.get(key) != rows[0].get(key) for row in rows)
    ]
    texts = [
        ["" if row.get(key) is None else printable(str(row[key])) for key in shown] for row in rows
    ]
    return tabulate(texts, shown, disable_numparse=True)


def _plan_row(job: Job, state: str) -> dict[str, object]:
    cell = job.cell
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
        **{
            key: getattr(cell, key)
            for key in ("per_class", "validation_per_class", "test_per_class")
        },
        "launch": cell.launch,
        "trials": cell.trials,
        "measure": ",".join(sorted(job.measures)) or "check only",
        **job.task.shown(cell),
    }
