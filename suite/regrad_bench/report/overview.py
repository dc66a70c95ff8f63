"""What a report says of the run as a whole, as plain text."""

from collections import Counter
from collections.abc import Sequence

from regrad_bench.records import Environment, Record
from regrad_bench.report.labels import RECIPE, counted, printable, shared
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
    common = shared(as_shown(records), () if trained else RECIPE) if records else {}
    return printable(f"Every cell: {', '.join(common.values())}.") if common else ""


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
