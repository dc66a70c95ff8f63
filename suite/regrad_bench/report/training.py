"""Loss and validation score in the course of training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrad_bench.records import Record, Scores
from regrad_bench.report import style
from regrad_bench.report.labels import has_methods
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.panels import (
    IN_LEGEND,
    comparable,
    has_several_seeds,
    one_scale,
    panel_rows,
    rule_and_method_legend,
)

ON_TOP = 3


def training_curves(records: Sequence[Record]) -> Figure | None:
    colours, methods = style.rule_colours(records), style.method_styles(records)
    groups = comparable([record for record in records if record.accuracy], colours)
    if not groups:
        return None
    note = "The mean and the range over seeds." if has_several_seeds(groups) else "One seed."
    sides = (side for r in records if r.accuracy for side in (r.accuracy.dense, r.accuracy.rule))
    if any(training.diverged for side in sides for training in side.trainings):
        note += " A training that diverged is dotted, and ends early."
    figure, rows = panel_rows("Training curves", note, groups, IN_LEGEND, trained=True)
    look = style.looks(records)
    for group, row in zip(groups, rows, strict=False):
        metric, marked = ShownMetric.of(*group), {} if has_methods(group) else {"marker": ""}
        for record in group:
            if record.accuracy and str(record.cell.rule) != "dense":
                _plot(row, record.accuracy.rule, metric, look(record) | marked)
        for dense in dict.fromkeys(record.accuracy.dense for record in group if record.accuracy):
            _plot(row, dense, metric, {"color": style.DENSE, "linestyle": "--", "zorder": ON_TOP})
        for axes in row:
            axes.locator_params("x", integer=True)
        row[0].set(xlabel="epoch", ylabel="training loss")
        row[1].set(xlabel="epoch", ylabel=metric.axis("validation"))
        rule_and_method_legend(row[-1], group, colours, methods, dense={"linestyle": "--"})
    one_scale(groups, rows, "y")
    return figure


def _plot(row: Sequence[Axes], scores: Scores, metric: ShownMetric, look: dict[str, Any]) -> None:
    by_epoch: dict[float, list[tuple[float, float]]] = {}
    for training in scores.trainings:
        curve = {
            point.epoch: (point.train_loss, metric.scale * point.validation_accuracy)
            for point in training.curve
        }
        if training.diverged:
            for axes, values in zip(row, zip(*curve.values(), strict=True), strict=False):
                axes.plot(list(curve), values, ".:", color=look["color"], linewidth=0.8)
            continue
        for epoch, both in curve.items():
            by_epoch.setdefault(epoch, []).append(both)
    epochs = sorted(by_epoch)
    look = look | {"marker": "o"} if len(epochs) == 1 else look
    for part, axes in enumerate(row):
        seeds = [np.array(by_epoch[epoch])[:, part] for epoch in epochs]
        axes.plot(epochs, [each.mean() for each in seeds], **look)
        lows, highs = [each.min() for each in seeds], [each.max() for each in seeds]
        axes.fill_between(epochs, lows, highs, color=look["color"], alpha=0.18, linewidth=0)
