"""The report's tables as plain text, which each format then escapes in its own way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from regrad_bench.records import Check, Record, Scores, Speedup
from regrad_bench.report.frontier import VARYING, Point, frontiers, target
from regrad_bench.report.labels import counted, differences, idle_recipe, printable, shared
from regrad_bench.report.rounds import with_dense
from regrad_bench.report.transfer import transfer_rows
from regrad_bench.report.views import as_shown

MISSING = "–"
# A cell of any other column starts with a number.
WORD_COLUMNS = {"model", "rule", "method", "settings", "status", "reason", "shown to", "on target"}
OWN_COLUMNS = ("model", "rule", "method")
NOTES = (
    "A speed-up is dense autograd's time over the rule's, selection included: the median and its "
    "95% interval. Below 1× the rule is slower. Accuracy is on the test split: the mean ± the "
    "standard deviation over seeds, beside dense training with the same seeds and recipe. "
    "The cosine is to the dense gradient, over all parameters. "
    "The error is the largest against the rule's float64 reference. The variance is what the rule "
    "adds to dL/dW in the untrained model, over that between batches. A dash means not measured."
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
    found = [
        _table("results", "Results", passed, NOTES),
        _table("failures", "Wrong, unsupported or in error", failed),
        _table("pruning", "Pruning by round", rounds, ROUND_NOTES),
        _table("transfer", "Targeted transfer", attacks, TRANSFER_NOTES),
    ]
    for number, (group, points) in enumerate(frontiers(records), start=1):
        found.append(_time_to_accuracy(f"time_to_accuracy_{number}", group, points))
    return [table for table in found if table.rows]


def _table(name: str, title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> Table:
    """Columns that are empty throughout are left out."""
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    body = [[printable(row[column]) or MISSING for column in columns] for row in rows]
    return Table(name, title, columns, body, printable(note))


def _name(record: Record, other_settings: str) -> dict[str, str]:
    cell = record.cell
    chosen = Counter(record.methods.values()) if cell.method == "auto" else Counter()
    choices = ", ".join(f"{count} {method}" for method, count in chosen.most_common())
    return {
        "model": cell.model,
        "rule": str(cell.rule),
        "method": f"{cell.method} (layers: {choices})" if choices else cell.method,
        "settings": other_settings,
    }


def _results(record: Record) -> dict[str, str]:
    speed, memory, accuracy, check = record.speed, record.memory, record.accuracy, record.check
    return {
        "backward speed-up": _speedup(speed.backward) if speed else "",
        "step speed-up": _speedup(speed.step) if speed else "",
        "accuracy, %": _scores(accuracy.rule) if accuracy else "",
        "dense accuracy, %": _scores(accuracy.dense) if accuracy else "",
        "change, points": (
            f"{100 * (accuracy.rule.mean - accuracy.dense.mean):+.1f}" if accuracy else ""
        ),
        "peak, MB": f"{memory.rule.peak_bytes / 1e6:,.1f}" if memory else "",
        "dense peak, MB": f"{memory.dense.peak_bytes / 1e6:,.1f}" if memory else "",
        "saved, MB": f"{memory.rule.saved_bytes / 1e6:,.1f}" if memory else "",
        "dense saved, MB": f"{memory.dense.saved_bytes / 1e6:,.1f}" if memory else "",
        "cosine": f"{check.cosine:.4f}" if check and check.cosine is not None else "",
        "error": f"{check.max_error:.1e}" if check and check.max_error is not None else "",
        "added ÷ batch variance": _variance(check),
        "never called, so dense": counted(len(check.bypassed), "layer")
        if check and check.bypassed
        else "",
    }


def _rounds(record: Record) -> list[dict[str, str]]:
    return [
        {
            "method": "",
            "round": str(number),
            "parameters": f"{each.size.parameters:,}",
            "MFLOPs": f"{each.size.flops / 1e6:,.1f}",
            "step, ms": f"{1e3 * each.speed.rule.total:,.1f}" if each.speed else "",
            "step speed-up": _speedup(each.speed.step) if each.speed and number else "",
            "peak, MB": f"{each.memory.rule.peak_bytes / 1e6:,.1f}" if each.memory else "",
            "before retraining, %": _scores(each.unretrained) if each.unretrained else "",
            "accuracy, %": _scores(each.accuracy) if each.accuracy else "",
        }
        for number, each in enumerate(with_dense(record))
    ]


def _time_to_accuracy(name: str, group: Sequence[Record], points: Sequence[Point]) -> Table:
    goal = target(points)
    rows = [
        {
            "rule": point.name,
            "epochs": str(point.recipe.epochs),
            "lr": f"{point.recipe.lr:g}",
            "seeds": str(len(point.recipe.seeds)),
            "seconds": f"{point.seconds:,.0f}",
            "validation, %": f"{100 * point.validation:.2f}",
            "test, %": _scores(point.scores),
            "on target": "yes" if point.validation >= goal else "no",
        }
        for point in points
    ]
    settings = ", ".join(shared(group, VARYING).values())
    note = f"For {settings}. The target is a validation accuracy of {100 * goal:.2f}%."
    return _table(name, "Time to accuracy", rows, note)


def _variance(check: Check | None) -> str:
    layers = check.layers if check else ()
    batch = sum(layer.batch_variance or 0 for layer in layers)
    return f"{sum(layer.added_variance or 0 for layer in layers) / batch:.3g}" if batch else ""


def _failure(record: Record) -> dict[str, str]:
    return {"status": record.status, "reason": record.reason}


def _speedup(speedup: Speedup) -> str:
    return f"{speedup.median:.2f}× ({speedup.low:.2f}–{speedup.high:.2f})"


def _scores(scores: Scores) -> str:
    text = f"{100 * scores.mean:.1f}"
    if scores.std is not None:
        text += f" ± {100 * scores.std:.1f}"
    if diverged := sum(training.diverged for training in scores.trainings):
        text += f" ({diverged} of {len(scores.trainings)} diverged)"
    return text
