"""The report's tables as plain text, which each format then escapes in its own way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from regrad_bench.records import Check, Record, Speedup
from regrad_bench.report import budgets
from regrad_bench.report.claims import NO_CLAIM_NOTE, claim_text, claims_nothing
from regrad_bench.report.labels import (
    counted,
    dense_name,
    differences,
    has_methods,
    idle_recipe,
    printable,
    rule_label,
    subject,
)
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.rounds import with_dense
from regrad_bench.report.stats.change import change_of
from regrad_bench.report.transfer import transfer_rows
from regrad_bench.report.views import as_shown

MISSING = "–"
# A cell of any other column starts with a number.
WORD_COLUMNS = {
    "model",
    "rule",
    "method",
    "settings",
    "status",
    "reason",
    "shown to",
    "remark",
    "claim",
}
OWN_COLUMNS = ("model", "rule", "method")
NOTES = (
    "A speed-up is dense autograd's time over the rule's, selection included: the median and its "
    "95% interval. Below 1× the rule is slower. Accuracy is on the test split: the mean ± the "
    "standard deviation over seeds, beside dense training with the same seeds and recipe. "
    "The change has its 95% interval, paired by seed and by example; an older record of one seed "
    "has none. The cosine is to the dense gradient, over all parameters. "
    "The error is the largest against the rule's float64 reference. The variance is what the rule "
    "adds to dL/dW in the untrained model, over that between batches. A dash means not measured."
)
GRADIENT_ERROR_NOTE = (
    "The gradient error is the squared distance from the dense gradient, over its variance between "
    "batches: at 1, it adds as much variance as halving the batch. It is that of all parameters or "
    "of the median parameter tensor, whichever is larger."
)
ROUND_NOTES = (
    "Round 0 is the dense model, which has none of the epochs of retraining. FLOPs are those of "
    "one image's forward pass. The results above are the last round's."
)
TRANSFER_NOTES = (
    "Iteration 0 is the clean images. Accuracy is on the true labels. The attacked model is asked "
    "without the rule."
)


@dataclass(frozen=True)
class Table:
    name: str  # fit for a file or an anchor
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str

    @property
    def numeric(self) -> list[bool]:
        return [column not in WORD_COLUMNS for column in self.columns]


def tables(records: Sequence[Record]) -> list[Table]:
    """Those that have rows."""
    if not (records := as_shown(records)):
        return []
    has_methods_to_tell = has_methods(records)
    with_recipe = differences(records, OWN_COLUMNS)
    brief = differences(records, [*OWN_COLUMNS, *idle_recipe(records)])
    named = [
        (r, _name(r, (with_recipe if r.accuracy or r.transfer else brief)[i]))
        for i, r in enumerate(records)
    ]
    passed = [name | _results(r) for r, name in named if r.status == "ok"]
    failed = [name | _failure(r) for r, name in named if r.status != "ok"]
    rounds = [name | row for r, name in named for row in _rounds(r)]
    attacks = [name | row for r, name in named for row in transfer_rows(r)]
    sooner = [
        name | {"method": r.cell.method if has_methods_to_tell else ""} | row
        for r, name in named
        if r.status == "ok"
        for row in budgets.speedup_rows(r)
    ]
    found = [
        table_of("results", "Results", passed, _results_note(records)),
        table_of("time_to_accuracy", "Time to accuracy", sooner, budgets.SPEEDUP_NOTES),
        table_of(
            "budgets",
            "Accuracy by budget",
            _by_budget(named, has_methods_to_tell),
            budgets.BUDGET_NOTES,
        ),
        table_of("failures", "Wrong, unsupported or in error", failed),
        table_of("pruning", "Pruning by round", rounds, ROUND_NOTES),
        table_of("transfer", "Targeted transfer", attacks, TRANSFER_NOTES),
    ]
    return [table for table in found if table.rows]


def table_of(name: str, title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> Table:
    """Columns that are empty throughout are left out."""
    ordered: list[str] = []
    for layout in dict.fromkeys(map(tuple, rows)):  # rows differ where their metrics do
        place = len(ordered)
        for column in reversed(layout):
            if column not in ordered:
                ordered.insert(place, column)
            place = ordered.index(column)
    columns = [column for column in ordered if any(row.get(column) for row in rows)]
    body = [[printable(row.get(column, "")) or MISSING for column in columns] for row in rows]
    return Table(name, title, columns, body, printable(note))


def _name(record: Record, other_settings: str) -> dict[str, str]:
    cell = record.cell
    chosen = Counter(record.methods.values()) if cell.method == "auto" else Counter()
    choices = ", ".join(f"{count} {method}" for method, count in chosen.most_common())
    return {
        "model": subject(record),
        "rule": rule_label(record) or str(cell.rule),
        "method": f"{cell.method} (layers: {choices})" if choices else cell.method,
        "settings": other_settings,
    }


def _results(record: Record) -> dict[str, str]:
    speed, memory, accuracy, check = record.speed, record.memory, record.accuracy, record.check
    metric, change = ShownMetric.of(record), change_of(record)
    return {
        "backward speed-up": speedup_text(speed.backward) if speed else "",
        "step speed-up": speedup_text(speed.step) if speed else "",
        metric.column: metric.scores(accuracy.rule) if accuracy else "",
        f"dense {metric.column}": metric.scores(accuracy.dense) if accuracy else "",
        metric.change_column: metric.change(change) if change else "",
        "test examples": budgets.shown_size(record),
        "peak, MB": f"{memory.rule.peak_bytes / 1e6:,.1f}" if memory else "",
        "dense peak, MB": f"{memory.dense.peak_bytes / 1e6:,.1f}" if memory else "",
        "saved, MB": f"{memory.rule.saved_bytes / 1e6:,.1f}" if memory else "",
        "dense saved, MB": f"{memory.dense.saved_bytes / 1e6:,.1f}" if memory else "",
        "cosine": f"{check.cosine:.4f}" if check and check.cosine is not None else "",
        "error": f"{check.max_error:.1e}" if check and check.max_error is not None else "",
        "claim": claim_text(record),
        "added ÷ batch variance": _variance(check),
        "gradient error": f"{record.gradient_error.value:.3g}" if record.gradient_error else "",
        "never called, so dense": counted(len(check.bypassed), "layer")
        if check and check.bypassed
        else "",
    }


def _rounds(record: Record) -> list[dict[str, str]]:
    metric = ShownMetric.of(record)
    before = "before retraining" + ", %" * metric.is_accuracy
    return [
        {
            "method": "",
            "round": str(number),
            "parameters": f"{each.size.parameters:,}",
            "MFLOPs": f"{each.size.flops / 1e6:,.1f}",
            "step, ms": f"{1e3 * each.speed.rule.total:,.1f}" if each.speed else "",
            "step speed-up": speedup_text(each.speed.step) if each.speed and number else "",
            "peak, MB": f"{each.memory.rule.peak_bytes / 1e6:,.1f}" if each.memory else "",
            before: metric.scores(each.unretrained) if each.unretrained else "",
            metric.column: metric.scores(each.accuracy) if each.accuracy else "",
        }
        for number, each in enumerate(with_dense(record))
    ]


def _by_budget(
    named: Sequence[tuple[Record, dict[str, str]]], with_method: bool
) -> list[dict[str, str]]:
    """A dense baseline comes once, before the first rule that it serves."""
    rows, seen = [], set()
    for record, name in named:
        if not (accuracy := record.accuracy) or record.status != "ok":
            continue
        sides = {dense_name(record): accuracy.dense} if accuracy.dense not in seen else {}
        seen.add(accuracy.dense)
        if str(record.cell.rule) != "dense":
            sides[name["rule"]] = accuracy.rule
        for rule, side in sides.items():
            method = record.cell.method if with_method and side is not accuracy.dense else ""
            start = name | {"rule": rule, "method": method}
            rows += [start | row for row in budgets.budget_rows(record, side)]
    return rows


def _results_note(records: Sequence[Record]) -> str:
    needed = {
        NOTES: True,
        GRADIENT_ERROR_NOTE: any(r.gradient_error for r in records if r.status == "ok"),
        NO_CLAIM_NOTE: any(map(claims_nothing, records)),
    }
    return " ".join(note for note, is_needed in needed.items() if is_needed)


def _variance(check: Check | None) -> str:
    layers = check.layers if check else ()
    batch = sum(layer.batch_variance or 0 for layer in layers)
    return f"{sum(layer.added_variance or 0 for layer in layers) / batch:.3g}" if batch else ""


def _failure(record: Record) -> dict[str, str]:
    return {"status": record.status, "reason": record.reason}


def speedup_text(speedup: Speedup) -> str:
    return f"{speedup.median:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"
