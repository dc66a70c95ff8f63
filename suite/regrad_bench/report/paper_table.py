"""The results as a paper has them: few columns, and dense as the first row of each group."""

from collections.abc import Sequence

from regrad_bench.records import Record
from regrad_bench.report.budgets import shown_size
from regrad_bench.report.labels import (
    RULE_AND_HOW,
    dense_name,
    differences,
    grouped,
    idle_recipe,
    rule_names,
    subject,
)
from regrad_bench.report.metric import ShownMetric, bracketed, speedup_words
from regrad_bench.report.stats.change import change_of
from regrad_bench.report.stats.to_accuracy import speedup_of
from regrad_bench.report.tables import Table, speedup_text, table_of
from regrad_bench.report.views import as_shown

NOTES = (
    "Speed-ups are over dense. Scores are on the test split: the mean ± the standard deviation "
    "over seeds. Brackets hold 95% intervals, which for a change are paired by seed and example."
)


def paper_table(records: Sequence[Record]) -> Table:
    groups = grouped([r for r in as_shown(records) if r.status == "ok"], *RULE_AND_HOW)
    firsts, unsaid = [group[0] for group in groups], ["model", *RULE_AND_HOW]
    with_recipe = differences(firsts, unsaid)
    brief = differences(firsts, [*unsaid, *idle_recipe(firsts, RULE_AND_HOW)])
    rows = []
    for at, group in enumerate(groups):
        trained = [record for record in group if record.accuracy]
        heading = {
            "model": subject(group[0]),
            "settings": (with_recipe if trained else brief)[at],
            "test examples": shown_size(trained[0]) if trained else "",
        }
        rules = [record for record in group if str(record.cell.rule) != "dense"]
        rows.append(heading | _dense_row(group))
        for name, record in zip(rule_names(rules), rules, strict=True):
            rows.append(heading | {"rule": name} | _rule_row(record))
    return table_of("results", "Results", rows, NOTES)


def _dense_row(group: Sequence[Record]) -> dict[str, str]:
    """Each measure is from the first cell that has it."""
    metric = ShownMetric.of(*group)
    memory = next((record.memory for record in group if record.memory), None)
    accuracy = next((record.accuracy for record in group if record.accuracy), None)
    same = "1.00×" if any(record.speed for record in group) else ""
    return {
        "rule": dense_name(group[0]),
        "backward speed-up": same,
        "step speed-up": same,
        "peak, MB": f"{memory.dense.peak_bytes / 1e6:,.1f}" if memory else "",
        metric.column: metric.scores(accuracy.dense) if accuracy else "",
        metric.change_column: "",
        "speed-up to accuracy": "1.00×" if any(map(speedup_of, group)) else "",
    }


def _rule_row(record: Record) -> dict[str, str]:
    speed, memory, accuracy, check = record.speed, record.memory, record.accuracy, record.check
    metric, change, sooner = ShownMetric.of(record), change_of(record), speedup_of(record)
    cosine = None if speed or memory or accuracy or not check else check.cosine
    return {
        "backward speed-up": speedup_text(speed.backward) if speed else "",
        "step speed-up": speedup_text(speed.step) if speed else "",
        "peak, MB": f"{memory.rule.peak_bytes / 1e6:,.1f}" if memory else "",
        metric.column: metric.scores(accuracy.rule) if accuracy else "",
        metric.change_column: metric.change(change) if change else "",
        "speed-up to accuracy": (
            f"{bracketed(*speedup_words(sooner))} {metric.read_at(sooner)}" if sooner else ""
        ).strip(),
        "cosine": "" if cosine is None else f"{cosine:.4f}",
    }
