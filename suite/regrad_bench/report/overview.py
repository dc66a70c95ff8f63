"""What a report says of the run as a whole, as plain text."""

from collections import Counter
from collections.abc import Sequence

from regrad_bench.records import Environment, Record
from regrad_bench.report.labels import RECIPE, counted, joined, printable, shared, task_settings
from regrad_bench.report.views import as_shown

TITLE = "Benchmark report"


def headline(records: Sequence[Record]) -> str:
    if not records:
        return "This run has no records."
    statuses = Counter(record.status for record in records)
    return f"{counted(len(records), 'cell')}: {', '.join(f'{n} {s}' for s, n in statuses.items())}."


def common_settings(records: Sequence[Record]) -> str:
    """It may be empty."""
    trained = any(record.accuracy or record.transfer for record in records)
    unsaid = () if trained else RECIPE
    common = shared(as_shown(records), unsaid) if records else {}
    said = {"Every cell": common} | {
        task: {key: text for key, text in own.items() if key not in (*common, *unsaid)}
        for task, own in task_settings(records).items()
    }
    return printable(" ".join(f"{name}: {joined(words)}." for name, words in said.items() if words))


def environments(records: Sequence[Record]) -> list[tuple[str, dict[str, str]]]:
    """Each command that added to the run, and the facts that it takes to repeat it."""
    distinct = {repr(record.environment): record.environment for record in records}
    return [(printable(each.command), _facts(each)) for each in distinct.values()]


def _facts(environment: Environment) -> dict[str, str]:
    changes = ", with uncommitted changes" if environment.dirty else ""
    facts = {
        "Started": environment.started,
        "Processor": f"{environment.cpu}, {counted(environment.threads, 'thread')}",
        **({"GPU": environment.gpu} if environment.gpu else {}),
        "Fused CPU kernel": environment.isa or "not available",
        "System": environment.system,
        "Versions": ", ".join(f"{name} {number}" for name, number in environment.versions.items()),
        "Commit": f"{environment.commit or 'unknown'}{changes}",
    }
    return {name: printable(value) for name, value in facts.items()}
