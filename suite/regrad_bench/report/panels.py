"""A row of panels for each group of comparable cells, with its legend."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from regrad_bench.records import NO_METHOD, Record
from regrad_bench.report import style
from regrad_bench.report.labels import (
    RECIPE,
    dense_name,
    differences,
    grouped,
    has_methods,
    idle_recipe,
    rule_words,
)

IN_LEGEND = ("rule", "method")
MAX_ENTRY, LEGEND_WIDTH = 200, 44  # characters of a legend's entry, and of each of its lines
SAME_QUANTITY = re.compile(r".*(?=speed-up|\(% of dense)")  # whatever it is of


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


def has_several_seeds(groups: Sequence[Sequence[Record]]) -> bool:
    return any(len(record.cell.recipe.seeds) > 1 for group in groups for record in group)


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
    if style.for_paper():
        height = 0.65 * height if columns == 1 else 0.6 + 1.45 * math.ceil(columns / 2)
    figure = style.new_figure(title, note, records, height * len(groups), without=unsaid)
    if style.for_paper():
        parts = figure.subfigures(len(groups), squeeze=False)[:, 0]
        grid = math.ceil(columns / 2), min(columns, 2)
        cells = [(part, part.add_gridspec(*grid)) for part in parts]
        rows = [[part.add_subplot(cell[at]) for at in range(columns)] for part, cell in cells]
    else:
        rows = [list(row) for row in figure.subplots(len(groups), columns, squeeze=False)]
    firsts = [group[0] for group in groups]
    names = differences(firsts, [*within, *(() if trained else idle_recipe(firsts, within))])
    for row, name in zip(rows, names, strict=True):
        name_row(row, name)
        for axes in row:
            axes.grid()
    return figure, rows


def name_row(row: Sequence[Axes], name: str) -> None:
    row[0].set_title(style.wrap(name, 42 if style.for_paper() else 100), weight="bold")


def one_scale(groups: Sequence[Sequence[Record]], rows: Sequence[Sequence[Axes]], xy: str) -> None:
    """Give the panels that show one quantity the same limits on these axes, "x" and "y".

    Each user's task keeps its own, since two losses or metrics need have nothing in common.
    """
    alike = defaultdict(list)
    for group, row in zip(groups, rows, strict=False):
        own = None if group[0].cell.size else group[0].cell.task
        for axes in row:
            for axis in (getattr(axes, f"{name}axis") for name in xy):
                if len(axis.get_majorticklocs()):
                    quantity = SAME_QUANTITY.sub("", axis.get_label_text())
                    alike[axis.axis_name, quantity, own].append(axes)
    for (name, *_), panels in alike.items():
        style.same_limits(panels, name)


def legend(axes: Axes, entries: Mapping[str, Any] | None = None, width: int = LEGEND_WIDTH) -> None:
    """Beside the panel, or in a paper below its row: `entries`, or else what is labelled in it."""
    if entries is None:
        handles, labels = axes.get_legend_handles_labels()
        entries = dict(zip(labels, handles, strict=True))
    width = style.COLUMN_CHARACTERS if style.for_paper() else width
    wrapped = [
        style.wrap(label, width, max_lines=math.ceil(MAX_ENTRY / width)) for label in entries
    ]
    shown = list(map(style.in_legend, wrapped))
    if style.for_paper():
        style.legend_below(axes.figure, list(entries.values()), shown)
    else:
        axes.legend(entries.values(), shown, loc="upper left", bbox_to_anchor=(1.01, 1))


def rule_and_method_legend(
    axes: Axes,
    group: Sequence[Record],
    colours: Mapping[str, str],
    methods: Mapping[str, Any],
    dense: Mapping[str, Any],
    remarks: Mapping[str, str] | None = None,
) -> None:
    """A colour for each rule and a marker for each of several methods. `dense` is its look.

    A rule's entry ends with its remark, if it has one.
    """
    entries = {dense_name(group[0]): Line2D([], [], color=style.DENSE, **dense)}
    for rule in map(rule_words, group):
        name = f"{rule}: {remarks[rule]}" if remarks and rule in remarks else rule
        entries.setdefault(name, Line2D([], [], color=colours[rule], linewidth=3))
    for record in group if has_methods(group) else ():
        if record.cell.method == NO_METHOD:
            continue
        marker = methods[record.cell.method]["marker"]
        key = Line2D([], [], color=style.DENSE, marker=marker, linestyle="none", fillstyle="none")
        entries[f"method: {record.cell.method}"] = key
    legend(axes, entries, 64 if remarks else LEGEND_WIDTH)
