"""Figures of lines and points."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrad_bench.records import Record, Scores, Speedup
from regrad_bench.report import style
from regrad_bench.report.labels import (
    dense_name,
    grouped,
    has_methods,
    joined,
    printable,
    rule_words,
    settings,
)
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.panels import (
    IN_LEGEND,
    comparable,
    has_several_seeds,
    legend,
    one_scale,
    panel_rows,
    rule_and_method_legend,
)

MAX_LAYER_NAMES = 28
LEAST_POINTS = 5  # on an axis of accuracy, or a difference within the noise would fill it
PARTS = {"backward": "backward pass", "step": "whole step"}
DENSE_POINT: dict[str, Any] = {"marker": "*", "markersize": 10, "linestyle": "none"}


def speedup_by_fraction(records: Sequence[Record]) -> Figure | None:
    timed = [record for record in records if record.speed and _keep(record)]
    sweeps = [s for s in grouped(timed, "rule.keep") if len({_keep(r) for r in s}) > 1]
    groups = grouped([record for sweep in sweeps for record in sweep], "rule.keep", "method")
    if not groups:
        return None
    note = "Higher is faster. Medians with 95% intervals, selection included."
    title, methods = "Speed-up against the fraction kept", style.method_styles(records)
    figure, rows = panel_rows(title, note, groups, ("rule.keep", "method"), trained=False)
    for group, row in zip(groups, rows, strict=False):
        fractions = sorted({100 * _keep(record) for record in group})
        for axes, (part, name) in zip(row, PARTS.items(), strict=True):
            style.dense_line(axes, vertical=False, name=dense_name(group[0]))
            for sweep in grouped(group, "rule.keep"):
                sweep.sort(key=_keep)
                speedups = [_speedup(record, part) for record in sweep]
                axes.errorbar(
                    [100 * _keep(record) for record in sweep],
                    [speedup.median for speedup in speedups],
                    yerr=style.whiskers(speedups),
                    label=style.in_legend(_sweep_name(sweep[0], has_methods(timed))),
                    **methods[sweep[0].cell.method],
                )
            style.log_axis(axes, fractions)
            axes.set(xlabel="fraction kept (%)", ylabel=f"{name} speed-up (×)")
            axes.set_ylim(bottom=0)
        legend(row[-1])
    one_scale(groups, rows, "y")
    return figure


def cosine_by_layer(records: Sequence[Record]) -> Figure | None:
    checked = [  # a rule on the whole model has one cosine, which the table gives
        record
        for record in records
        if record.check and any(c.name and c.cosine is not None for c in record.check.layers)
    ]
    colours = style.rule_colours(records)
    groups = comparable([methods[0] for methods in grouped(checked, "method")], colours)
    if not groups:
        return None
    note = (
        "Of each weight's gradient, before any training: 1 is the true direction, and 0 is "
        "unrelated to it. A rule run by several methods shows the first."
    )
    title = "Cosine to the dense gradient by layer"
    figure, rows = panel_rows(title, note, groups, IN_LEGEND, trained=False, columns=1, height=3.3)
    for group, (axes,) in zip(groups, rows, strict=False):
        cosines = [{c.name: c.cosine for c in r.check.layers} for r in group if r.check]
        names = list(dict.fromkeys(name for by_layer in cosines for name in by_layer))
        style.dense_line(axes, vertical=False, name=dense_name(group[0]))
        for record, by_layer in zip(group, cosines, strict=True):
            values = np.array([by_layer.get(name) for name in names], dtype=float)
            rule = rule_words(record)
            axes.plot(values, marker=".", label=style.in_legend(rule), color=colours[rule])
        room = MAX_LAYER_NAMES // (3 if style.for_paper() else 1)
        shown = range(0, len(names), math.ceil(len(names) / room))
        labels = [names[i] if len(names[i]) < 24 else f"…{names[i][-22:]}" for i in shown]
        labels = [printable(label) or "(model)" for label in labels]
        axes.set_xticks(
            shown, labels, rotation=45, ha="right", rotation_mode="anchor", size="small"
        )
        axes.set(xlabel="layer", ylabel="cosine", ylim=(min(0, axes.get_ylim()[0]), 1.05))
        legend(axes)
    one_scale(groups, rows, "y")
    return figure


def accuracy_by_speedup(records: Sequence[Record]) -> Figure | None:
    colours, methods = style.rule_colours(records), style.method_styles(records)
    groups = comparable([record for record in records if record.accuracy and record.speed], colours)
    if not groups:
        return None
    note = "To the right is faster. Whiskers: the 95% interval of the speed-up"
    if has_several_seeds(groups):
        note += ", and the standard deviation over seeds."
    else:
        note += ". With one seed, small differences in the score may be chance."
    look = style.looks(records)
    figure, rows = panel_rows("Accuracy against speed-up", note, groups, IN_LEGEND, trained=True)
    for group, row in zip(groups, rows, strict=False):
        accuracies = [record.accuracy for record in group if record.accuracy]
        metric = ShownMetric.of(*group)
        for axes, (part, name) in zip(row, PARTS.items(), strict=True):
            style.dense_line(axes, vertical=True)
            for scores in dict.fromkeys(accuracy.dense for accuracy in accuracies):
                dense = DENSE_POINT | {"color": style.DENSE}
                _plot_scores(axes, Speedup(1, 1, 1), scores, metric, dense)
            for record, accuracy in zip(group, accuracies, strict=True):
                _plot_scores(axes, _speedup(record, part), accuracy.rule, metric, look(record))
            axes.set(xlabel=f"{name} speed-up (×)", ylabel=metric.axis())
            axes.margins(0.1)
            low, high = axes.get_ylim()
            if metric.is_accuracy and (lacking := LEAST_POINTS - (high - low)) > 0:
                axes.set_ylim(low - lacking / 2, high + lacking / 2)
        rule_and_method_legend(row[-1], group, colours, methods, dense=DENSE_POINT)
    one_scale(groups, rows, "xy")
    return figure


def _sweep_name(record: Record, several_methods: bool) -> str:
    words = settings(record, ["rule.keep"]).items()
    rule = joined({key: text for key, text in words if key.startswith("rule")})
    return record.cell.method if several_methods else rule


def _keep(record: Record) -> float:
    """0 if the rule has no fraction for a log axis. A user's own may mean anything by `keep`."""
    keep = record.cell.rule.settings.get("keep", 0)
    return float(keep) if not isinstance(keep, str | bool) and 0 < keep <= 1 else 0


def _speedup(record: Record, part: str) -> Speedup:
    return getattr(record.speed, part)


def _plot_scores(
    axes: Axes, speedup: Speedup, scores: Scores, metric: ShownMetric, look: dict[str, Any]
) -> None:
    spread = None if scores.std is None else metric.scale * scores.std
    point: dict[str, Any] = look | {"linestyle": "none"}
    axes.errorbar(
        speedup.median, metric.scale * scores.mean, spread, style.whiskers([speedup]), **point
    )
