"""Figures with one row for each cell."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from regrad_bench.records import NO_METHOD, Record
from regrad_bench.report import style
from regrad_bench.report.labels import (
    RECIPE,
    differences,
    grouped,
    has_methods,
    idle_recipe,
    rule_words,
)

GROUP_GAP = 0.4  # rows
FORWARD, OPTIMIZER = "#D9D9D9", "#A0A0A0"


def speedup_by_method(records: Sequence[Record]) -> Figure | None:
    rows = _Rows(records, "speed")
    if not rows.records:
        return None
    note = "Longer is faster. Medians with 95% intervals. Dashed: ordinary (dense) autograd."
    figure, columns = rows.figure("Speed-up over dense autograd", note, columns=2)
    speeds = [record.speed for record in rows.records if record.speed]
    parts = {"backward pass": [s.backward for s in speeds], "whole step": [s.step for s in speeds]}
    for axes, (name, speedups) in zip(columns, parts.items(), strict=True):
        medians = [speedup.median for speedup in speedups]
        axes.barh(rows.y, medians, 0.7, color=rows.colours, xerr=style.whiskers(speedups))
        axes.set_xlabel(f"{name} speed-up (×)")
        style.write_values(axes, rows.y, [f"{median:.2f}×" for median in medians])
    style.same_limits(columns, "x")
    rows.add_method_key(figure)
    return figure


def peak_memory(records: Sequence[Record]) -> Figure | None:
    rows = _Rows(records, "memory")
    if not rows.records:
        return None
    note = "Shorter is less. One forward and backward pass. Dashed: dense = 1."
    figure, columns = rows.figure("Peak memory", note, columns=2)
    memories = [record.memory for record in rows.records if record.memory]
    parts = {
        "peak memory": [(m.rule.peak_bytes, m.dense.peak_bytes) for m in memories],
        "saved for backward": [(m.rule.saved_bytes, m.dense.saved_bytes) for m in memories],
    }
    for axes, (name, sizes) in zip(columns, parts.items(), strict=True):
        ratios = [size / max(dense, 1) for size, dense in sizes]
        axes.barh(rows.y, ratios, 0.7, color=rows.colours)
        axes.set_xlabel(f"{name} ÷ dense (×)")
        texts = [f"{r:.2f}×  {s / 1e6:,.1f} MB" for r, (s, _) in zip(ratios, sizes, strict=True)]
        style.write_values(axes, rows.y, texts)
    style.same_limits(columns, "x")
    rows.add_method_key(figure)
    return figure


def step_time(records: Sequence[Record]) -> Figure | None:
    rows = _Rows(records, "speed")
    if not rows.records:
        return None
    note = "Median times. In each pair, dense is above and the rule is below. Dashed: dense = 1."
    figure, (axes,) = rows.figure("Where a step's time goes", note, columns=1, min_lines=2)
    dense = np.array([astuple(record.speed.dense) for record in rows.records if record.speed])
    rule = np.array([astuple(record.speed.rule) for record in rows.records if record.speed])
    for times, offset, backward in ((dense, -0.19, style.DENSE), (rule, 0.19, rows.colours)):
        fractions = times / dense.sum(1, keepdims=True)
        starts = fractions.cumsum(1) - fractions
        for part, colour in enumerate((FORWARD, backward, OPTIMIZER)):
            axes.barh(rows.y + offset, fractions[:, part], 0.34, starts[:, part], color=colour)
    axes.set(xlabel="time ÷ the dense step (×)")
    totals = zip(1e3 * dense.sum(1), 1e3 * rule.sum(1), strict=True)
    style.write_values(axes, rows.y, [f"{old:,.1f} → {new:,.1f} ms" for old, new in totals])
    keys = {
        "forward and loss": FORWARD,
        "backward, dense": style.DENSE,
        **dict(zip(_backward_names(rows.records), rows.colours, strict=True)),
        "optimizer": OPTIMIZER,
    }
    _add_key(figure, keys)
    return figure


def _add_key(figure: Figure, colours: Mapping[str, str]) -> None:
    handles = [
        Patch(color=colour, label=style.in_legend(style.wrap(label, 40, 1)))
        for label, colour in colours.items()
    ]
    if style.for_paper():
        style.legend_below(figure, handles, [str(each.get_label()) for each in handles])
    else:
        figure.legend(handles=handles, loc="outside lower center", ncols=5)


def _backward_names(records: Sequence[Record]) -> list[str]:
    """One method goes unnamed."""
    several = has_methods(records)
    methods = (record.cell.method for record in records)
    return [f"backward, {each if several or each == NO_METHOD else 'rule'}" for each in methods]


class _Rows:
    """The cells that have a measure, close together where they differ in method alone."""

    def __init__(self, records: Sequence[Record], measure: str) -> None:
        methods = style.method_styles(records)
        records = [record for record in records if getattr(record, measure)]
        self._cut_note = style.cut_note(style.MAX_ROWS, len(records), "cells")
        records = records[: style.MAX_ROWS]
        groups = grouped(records, "method")
        gap = GROUP_GAP if len(groups) < len(records) else 0
        self.records = [record for group in groups for record in group]
        self.colours = [methods[record.cell.method]["color"] for record in self.records]
        gaps_above = [gap * number for number, group in enumerate(groups) for _ in group]
        self.y = np.arange(len(records)) + gaps_above

    def add_method_key(self, figure: Figure) -> None:
        """What the bars' colours mean, if there are several."""
        methods = (record.cell.method for record in self.records)
        names = (each if each == NO_METHOD else f"method: {each}" for each in methods)
        if len(colours := dict(zip(names, self.colours, strict=True))) > 1:
            _add_key(figure, colours)

    def figure(
        self, title: str, note: str, columns: int, min_lines: int = 1
    ) -> tuple[Figure, list[Axes]]:
        names = differences(self.records, idle_recipe(self.records))
        labels = [
            style.wrap(name or rule_words(record), 24 if style.for_paper() else 64)
            for name, record in zip(names, self.records, strict=True)
        ]
        lines = max(min_lines, *(len(label.splitlines()) for label in labels))
        height = 1.2 + (self.y[-1] + 1) * (0.07 + 0.15 * lines)
        # In a column, the panels are one above the other.
        grid = (columns, 1) if style.for_paper() else (1, columns)
        if style.for_paper():
            height = columns * (0.5 + (self.y[-1] + 1) * (0.05 + 0.115 * lines)) + 0.3 * (
                columns == 1
            )
        if len(set(self.colours)) > 1:
            note += " Each method has its colour."
        figure = style.new_figure(
            title, note + self._cut_note, self.records, height, without=RECIPE
        )
        all_axes = list(figure.subplots(*grid, squeeze=False, gridspec_kw={"wspace": 0.08}).flat)
        for axes in all_axes:
            axes.set(yticks=[], ylim=(self.y[-1] + 0.7, -0.7))
            axes.grid(axis="x")
            style.dense_line(axes, vertical=True)
        for axes in all_axes[: grid[0]]:
            axes.set_yticks(self.y, labels)
        return figure, all_axes
