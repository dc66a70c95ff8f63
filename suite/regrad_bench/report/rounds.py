"""Pruning, round by round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from regrad_bench.records import Record, Round, Speedup
from regrad_bench.report import style
from regrad_bench.report.labels import rule_words
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.panels import IN_LEGEND, comparable, legend, one_scale, panel_rows

# Each panel's label, and the column that it shows as a fraction of round 0's.
COSTS = {
    "parameters": "parameters",
    "FLOPs": "flops",
    "step time": "relative_step_time",
    "peak memory": "peak_bytes",
}
UNRETRAINED: dict[str, Any] = {"marker": "x", "linestyle": "none"}


def with_dense(record: Record) -> list[Round]:
    """The rounds of a pruning record, after the dense model as round 0."""
    if record.pruning is None:
        return []
    first, same = record.pruning.rounds[0], Speedup(1, 1, 1)
    speed, memory = first.speed, first.memory
    dense = Round(
        record.pruning.dense,
        replace(speed, backward=same, step=same, rule=speed.dense) if speed else None,
        replace(memory, rule=memory.dense) if memory else None,
        None,
        record.accuracy.dense if record.accuracy else None,
    )
    return [dense, *record.pruning.rounds]


def by_round(record: Record) -> pd.DataFrame:
    """One row for each round. What was not measured is NaN."""
    scale = ShownMetric.of(record).scale
    rows = [
        {
            "parameters": each.size.parameters,
            "flops": each.size.flops,
            "relative_step_time": each.speed and 1 / each.speed.step.median,
            "peak_bytes": each.memory and each.memory.rule.peak_bytes,
            "accuracy": each.accuracy and scale * each.accuracy.mean,
            "spread": scale * (each.accuracy.std or 0) if each.accuracy else None,
            "unretrained": each.unretrained and scale * each.unretrained.mean,
        }
        for each in with_dense(record)
    ]
    return pd.DataFrame(rows, dtype=float)


def pruning_by_round(records: Sequence[Record]) -> Figure | None:
    colours = style.rule_colours(records)
    groups = comparable([record for record in records if record.pruning], colours)
    if not groups:
        return None
    trained = any(record.accuracy for group in groups for record in group)
    note = "Round 0 is the dense model. Lines coincide where cells have the same widths."
    if trained:
        note += " Whiskers: the standard deviation over seeds."
    figure, rows = panel_rows(
        "Pruning by round", note, groups, IN_LEGEND, trained=trained, columns=len(COSTS) + trained
    )
    for group, row in zip(groups, rows, strict=False):
        entries = {}
        for record in group:
            table = by_round(record)
            look: dict[str, Any] = {"color": colours[rule_words(record)], "marker": "o"}
            for axes, column in zip(row, COSTS.values(), strict=False):
                axes.plot(100 * table[column] / table[column][0], **look)
            if record.accuracy:
                row[-1].errorbar(table.index, table["accuracy"], table["spread"], **look)
                row[-1].plot(table["unretrained"], **look | UNRETRAINED)
            entries[rule_words(record)] = Line2D([], [], **look)
        for axes, name in zip(row, COSTS, strict=False):
            axes.set(ylabel=f"{name} (% of dense)", ylim=(0, max(105, axes.get_ylim()[1])))
        if trained:
            row[-1].set(ylabel=ShownMetric.of(*group).axis())
        if any(record.accuracy for record in group):
            entries["before retraining"] = Line2D([], [], color=style.DENSE, **UNRETRAINED)
        for axes in row:
            axes.set(xlabel="round", xlim=row[0].get_xlim())
            axes.locator_params("x", integer=True, nbins=5)
            if all(np.isnan(line.get_ydata(orig=False)).all() for line in axes.lines):
                axes.set(xticks=[], yticks=[])
                axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        legend(row[-1], entries, width=24)
    one_scale(groups, rows, "y")
    return figure
