"""Records as the terminal shows them while a run goes on. Only the table needs a package."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from regrad_bench.records import Accuracy, Record
from regrad_bench.report.claims import NO_CLAIM_NOTE, claim_text, claims_nothing
from regrad_bench.report.labels import printable, subject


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
    if record.gradient_error:
        parts.append(f"gradient error {record.gradient_error.value:.3g}")
    if record.accuracy:
        parts += _scores(record, record.accuracy)
    if record.transfer and cell.attack:
        successes = record.successes_by_model()
        rates = (f"{fmean(successes[name]):.0%} on {name}" for name in cell.attack.victims)
        parts.append(f"targeted success {', '.join(rates)}")
    if record.reason:
        parts.append(record.reason)
    method = cell.shown_method + ", in CUDA graphs" * (cell.launch == "graph")
    return f"{subject(record)}, batch {cell.batch}, {cell.rule}, {method}: {'; '.join(parts)}"


def _scores(record: Record, accuracy: Accuracy) -> list[str]:
    # Not at the top: these need NumPy, which `--help` does not.
    from regrad_bench.report.metric import ShownMetric, bracketed, speedup_words
    from regrad_bench.report.stats.change import change_of
    from regrad_bench.report.stats.to_accuracy import speedup_of

    metric = ShownMetric.of(record)
    rule, dense = (
        metric.value(side.mean) + metric.unit for side in (accuracy.rule, accuracy.dense)
    )
    parts = [f"{metric.name} {rule}"]
    if change := change_of(record):
        parts[0] += f" (dense {dense}), {metric.sentence(change)}"
    elif accuracy.test_size:
        parts[0] += f" on {accuracy.test_size:,} test examples"
    if (speedup := speedup_of(record)) and speedup.problem:
        parts.append(f"no speed-up to accuracy, as {speedup.problem}")
    elif speedup:
        words = bracketed(*speedup_words(speedup))
        parts.append(f"speed-up to accuracy {words} {metric.read_at(speedup)}".strip())
        if speedup.diverged:
            parts[-1] += ", without the budgets that diverged"
    return parts


def check_table(records: Sequence[Record]) -> str:
    from tabulate import tabulate

    rows = [
        {
            "model": printable(subject(record)),
            "batch": record.cell.batch,
            "rule": printable(str(record.cell.rule)),
            "method": printable(record.cell.shown_method),
            "status": record.status,
            "layers": len(record.check.layers) if record.check else None,
            "max_error": record.check.max_error if record.check else None,
        }
        for record in records
    ]
    if any(claims := [*map(claim_text, records)]):
        rows = [row | {"claim": claim} for row, claim in zip(rows, claims, strict=True)]
    note = f"\n{NO_CLAIM_NOTE}" * any(map(claims_nothing, records))
    return tabulate(rows, headers="keys", floatfmt=".1e") + note


def tally(records: Sequence[Record]) -> str:
    """Such as `11 ok, 1 unsupported`."""
    statuses = Counter(record.status for record in records)
    return ", ".join(f"{number} {status}" for status, number in statuses.items())
