"""report.md: the results as tables, the figures, and what is needed to repeat the run."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from regrad_bench.records import Check, Environment, Record, Scores, Speedup
from regrad_bench.report.frontier import VARYING, Point, frontiers, target
from regrad_bench.report.labels import RECIPE, counted, differences, idle_recipe, shared
from regrad_bench.report.rounds import with_dense
from regrad_bench.report.transfer import transfer_rows
from regrad_bench.report.views import as_shown, of_one_size

# An underscore inside a word, as in small_cnn, is plain text already.
MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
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


def render_markdown(records: Sequence[Record], figures: Mapping[str, str]) -> str:
    """`figures` gives each figure's title by its file name."""
    if not records:
        return "# Benchmark report\n\nThis run has no records.\n"
    records = as_shown(records)
    statuses = Counter(record.status for record in records)
    trained = any(record.accuracy or record.transfer for record in records)
    common = shared(records, () if trained else RECIPE)
    blocks = [
        "# Benchmark report",
        f"{counted(len(records), 'cell')}: {', '.join(f'{n} {s}' for s, n in statuses.items())}. "
        f"[summary.csv](summary.csv) has a row for each.",
    ]
    if common:
        blocks.append(f"Every cell: {plain_text(', '.join(common.values()))}.")
    with_recipe = differences(records, OWN_COLUMNS)
    brief = differences(records, [*OWN_COLUMNS, *idle_recipe(records)])
    rows = [
        (r, (with_recipe if r.accuracy or r.transfer else brief)[i]) for i, r in enumerate(records)
    ]
    if passed := [_name(r, other) | _results(r) for r, other in rows if r.status == "ok"]:
        blocks += ["## Results", _table(passed), NOTES]
    if failed := [_name(r, other) | _failure(r) for r, other in rows if r.status != "ok"]:
        blocks += ["## Wrong, unsupported or in error", _table(failed)]
    if rounds := [_name(r, other) | row for r, other in rows for row in _rounds(r)]:
        blocks += ["## Pruning by round", _table(rounds), ROUND_NOTES]
    if attacks := [_name(r, other) | row for r, other in rows for row in transfer_rows(r)]:
        blocks += ["## Targeted transfer", _table(attacks), TRANSFER_NOTES]
    for group, points in frontiers(of_one_size(records)):
        blocks += _time_to_accuracy(group, points)
    if figures:
        blocks += ["## Figures", *(f"![{title}]({file})" for file, title in figures.items())]
    blocks.append("## Environment")
    for environment in {repr(r.environment): r.environment for r in records}.values():
        blocks += _environment(environment)
    return "\n\n".join(blocks) + "\n"


def plain_text(text: str) -> str:
    """`text` on one line, with nothing left that Markdown or HTML would act on."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    body = [[plain_text(row[name]) or "–" for name in columns] for row in rows]
    return tabulate(body, columns, tablefmt="github", disable_numparse=True)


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


def _time_to_accuracy(group: Sequence[Record], points: Sequence[Point]) -> list[str]:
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
    settings = plain_text(", ".join(shared(group, VARYING).values()))
    note = f"{settings}. The target is a validation accuracy of {100 * goal:.2f}%."
    return ["## Time to accuracy", note, _table(rows)]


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


def _environment(environment: Environment) -> list[str]:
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
    return [
        textwrap.indent(environment.command, "    "),
        "\n".join(f"- {name}: {plain_text(value)}" for name, value in facts.items()),
    ]
