"""A row of panels for each group of comparable cells, with its legend."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from regrad_bench.records import Record
from regrad_bench.report import style
from regrad_bench.report.labels import RECIPE, differences, grouped, idle_recipe, rule_words

IN_LEGEND = ("rule", "method")


def comparable(records: Sequence[Record], colours: Mapping[str, str]) -> list[list[Record]]:
    """Groups that differ in rule and method alone, and in which no two rules share a colour."""
    groups: list[list[Record]] = []
    for alike in grouped(records, *IN_LEGEND):
        turns: dict[str, dict[str, int]] = {}  # by colour, then rule
        by_turn: dict[int, list[Record]] = {}
        for record in alike:
            rule = rule_words(record)
            of_colour = turns.setdefault(colours[rule], {})
            turn = of_colour.setdefault(rule, len(of_colour))
            by_turn.setdefault(turn, []).append(record)
        groups.extend(by_turn.values())
    return groups


def panel_rows(
    title: str,
    note: str,
    groups: Sequence[Sequence[Record]],
    within: Collection[str],
    *,
    trained: bool,
    columns: int = 2,
    height: float = 2.9,
) -> tuple[Figure, list[list[Axes]]]:
    """A row for each of the first groups, titled with what sets it apart.

    The settings `within` vary in a row.
    """
    note += style.cut_note(style.MAX_PANEL_ROWS, len(groups), "rows of panels")
    groups = groups[: style.MAX_PANEL_ROWS]
    records = [record for group in groups for record in group]
    unsaid = [*within, *(() if trained else RECIPE)]
    figure = style.new_figure(title, note, records, height * len(groups), without=unsaid)
    rows = [list(row) for row in figure.subplots(len(groups), columns, squeeze=False)]
    firsts = [group[0] for group in groups]
    names = differences(firsts, [*within, *(() if trained else idle_recipe(firsts, within))])
    for row, name in zip(rows, names, strict=True):
        row[0].set_title(style.wrap(name, 100), weight="bold")
        for axes in row:
            axes.grid()
    return figure, rows


def legend(axes: Axes, entries: Mapping[str, Any] | None = None, width: int = 44) -> None:
    """To the right of the panel: `entries`, or else what is labelled in it."""
    if entries is None:
        handles, labels = axes.get_legend_handles_labels()
        entries = dict(zip(labels, handles, strict=True))
    wrapped = [style.wrap(label, width, max_lines=math.ceil(88 / width)) for label in entries]
    shown = map(style.in_legend, wrapped)
    axes.legend(entries.values(), list(shown), loc="upper left", bbox_to_anchor=(1.01, 1))


def rule_and_method_legend(
    axes: Axes,
    group: Sequence[Record],
    colours: Mapping[str, str],
    methods: Mapping[str, Any],
    dense: Mapping[str, Any],
) -> None:
    """A colour for each rule and a marker for each method. `dense` is how dense is drawn."""
    entries = {"dense": Line2D([], [], color=style.DENSE, **dense)}
    for rule in map(rule_words, group):
        entries[rule] = Line2D([], [], color=colours[rule], linewidth=3)
    for record in group:
        marker = methods[record.cell.method]["marker"]
        key = Line2D([], [], color=style.DENSE, marker=marker, linestyle="none", fillstyle="none")
        entries[f"method: {record.cell.method}"] = key
    legend(axes, entries)
