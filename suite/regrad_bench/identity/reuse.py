"""Which trainings of other runs `--reuse` may take."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from regrad_bench.identity.changes import Present, differences
from regrad_bench.jobs import Job
from regrad_bench.records import Record
from regrad_bench.trainings import dense_part, settings_of, twin_of


def reusable(
    records: Sequence[Record], jobs: Sequence[Job], present: Present
) -> tuple[list[Record], list[str]]:
    """The records that have a training for some job, and what keeps trainings from being taken."""
    wanting: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if "accuracy" in job.measures:
            wanting[settings_of(twin_of(job.cell))].append(job)
    taken, changes = [], []
    for record in (record for record in records if record.accuracy):
        usable = None
        for job in wanting.get(settings_of(twin_of(record.cell)), ()):
            whole = settings_of(job.cell) == settings_of(record.cell)
            if (then := present.made(job, record)) is None:
                changes += present.changes(job, record)
                continue
            now = present.of(job)
            of_twin = differences(dense_part(then), dense_part(now))
            changes += differences(then, now) if whole else of_twin
            if not of_twin:
                usable = replace(record, digests=then)
        taken += [usable] if usable else []
    return taken, changes
