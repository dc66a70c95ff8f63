"""Which trainings of other runs `--reuse` may take."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from regrad_bench.execution.identity.changes import Present, differences
from regrad_bench.execution.job import Job
from regrad_bench.measure.trainings import baseline_of, dense_part, settings_of
from regrad_bench.records import Record


def reusable(
    records: Sequence[Record], jobs: Sequence[Job], present: Present
) -> tuple[list[Record], list[str]]:
    """The records that have a training for some job, and what keeps trainings from being taken."""
    wanting: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if "accuracy" in job.measures:
            wanting[settings_of(baseline_of(job.cell))].append(job)
    taken, changes = [], []
    for record in (record for record in records if record.accuracy):
        usable = None
        for job in wanting.get(settings_of(baseline_of(record.cell)), ()):
            whole = settings_of(job.cell) == settings_of(record.cell)
            if (then := present.made(job, record)) is None:
                changes += present.changes(job, record)
                continue
            now = present.of(job)
            of_baseline = differences(dense_part(then), dense_part(now))
            changes += differences(then, now) if whole else of_baseline
            if not of_baseline:
                usable = replace(record, digests=then)
        taken += [usable] if usable else []
    return taken, changes
