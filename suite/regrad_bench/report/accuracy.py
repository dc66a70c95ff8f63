"""Test accuracy, for a run with trainings that the figure against speed-up cannot show."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from regrad_bench.records import Record
from regrad_bench.report import style
from regrad_bench.report.labels import RECIPE, grouped, rule_words, settings, shared
from regrad_bench.report.panels import panel_rows

ROW_HEIGHT = 0.3  # inches
# A panel is one set of images, so that whatever can be compared is on one scale.
MACHINE = ("cpu", "threads")
WITHIN = ("model", "batch", "rule", "layers", "method", "device", "dtype", *MACHINE, *RECIPE)
NAME = ("model", "rule")  # every row starts with these
BASELINE: dict[str, Any] = {"color": style.DENSE, "marker": "d", "fillstyle": "none", "ls": "none"}


def accuracy_by_setting(records: Sequence[Record]) -> Figure | None:
    trained = [record for record in records if record.accuracy]
    if all(record.speed for record in trained):
        return None
    groups, colours = grouped(trained, *WITHIN), style.rule_colours(records)
    note = "A dot for each seed. The bar and the number are their mean."
    if any(map(_has_baseline, trained)):
        note += " A diamond is the mean of the dense baseline."
    note += style.cut_note(style.MAX_ROWS, max(map(len, groups)), "cells of a panel")
    groups = [group[: style.MAX_ROWS] for group in groups]
    height = 0.9 + ROW_HEIGHT * max(map(len, groups[: style.MAX_PANEL_ROWS]))
    varying = [key for key in WITHIN if any(key not in shared(group) for group in groups)]
    figure, rows = panel_rows(
        "Test accuracy", note, groups, [*varying, *NAME], trained=True, columns=1, height=height
    )
    for group, (axes,) in zip(groups, rows, strict=False):
        means = []
        for row, record in enumerate(group):
            assert record.accuracy
            scores, rule = record.accuracy.rule, rule_words(record)
            values = [100 * training.test_accuracy for training in scores.trainings]
            axes.plot(values, [row] * len(values), "o", color=colours[rule], alpha=0.8)
            if _has_baseline(record):
                axes.plot(100 * record.accuracy.dense.mean, row, markersize=8, **BASELINE)
            means.append(100 * scores.mean)
        axes.plot(means, range(len(group)), "|", color="black", markersize=13)
        style.write_values(axes, range(len(group)), [f"{mean:.2f}" for mean in means])
        axes.set_yticks(range(len(group)), _labels(group, varying))
        axes.set(xlabel="test accuracy (%)", ylim=(len(group) - 0.5, -0.5))
    return figure


def _has_baseline(record: Record) -> bool:
    """A pruned model's baseline lacks the epochs of retraining, so it is no fair mark."""
    return rule_words(record) != "dense" and record.pruning is None


def _labels(group: Sequence[Record], varying: Sequence[str]) -> list[str]:
    """The seeds show as dots, and the machine is no matter to accuracy."""
    said = set(varying).difference(NAME, MACHINE, ["seeds"])
    others = [", ".join(text for key, text in settings(r).items() if key in said) for r in group]
    return [
        style.wrap(f"{record.cell.model}, {rule_words(record)}, {other}".strip(", "), 70, 2)
        for record, other in zip(group, others, strict=True)
    ]
