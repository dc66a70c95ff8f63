"""How often an attack's images hit their target, model by model."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from regrad_bench.records import Record, Transfer
from regrad_bench.report import style
from regrad_bench.report.labels import rule_words
from regrad_bench.report.panels import (
    IN_LEGEND,
    comparable,
    legend,
    name_row,
    one_scale,
    panel_rows,
)


def judges(*records: Record) -> list[str]:
    return list(dict.fromkeys(each.model for record in records for each in record.transfer))


def iterations(record: Record) -> list[int]:
    return sorted({each.iteration for each in record.transfer})


def success_rate(record: Record, model: str, iteration: int | None = None) -> float:
    """Over all images and seeds; by default after the last iteration."""
    return fmean(hit for each in _at(record, model, iteration) for hit in each.successes)


def median_rank(record: Record, model: str, iteration: int | None = None) -> float:
    return median(rank for each in _at(record, model, iteration) for rank in each.target_ranks)


def transfer_rows(record: Record) -> list[dict[str, str]]:
    return [
        {
            "method": "",
            "shown to": model,
            "iteration": str(at),
            "targeted success, %": f"{100 * success_rate(record, model, at):.1f}",
            "target's median rank": f"{median_rank(record, model, at):g}",
            "accuracy, %": f"{100 * fmean(each.accuracy for each in _at(record, model, at)):.1f}",
        }
        for model in judges(record)
        for at in iterations(record)
    ]


def transfer_by_iteration(records: Sequence[Record]) -> Figure | None:
    colours = style.rule_colours(records)
    groups = comparable([record for record in records if record.transfer], colours)
    panels = [(group, model) for group in groups for model in judges(*group)]
    if not panels:
        return None
    note = "A success is the target class in first place. Its rank shows progress short of that."
    alike = [group for group, _ in panels]
    figure, rows = panel_rows("Targeted transfer", note, alike, IN_LEGEND, trained=True, height=2.4)
    for (group, model), (success, rank) in zip(panels, rows, strict=False):
        for record in (record for record in group if model in judges(record)):
            steps, rule = iterations(record), rule_words(record)
            look: dict[str, Any] = {
                "marker": "o",
                "color": colours[rule],
                "label": style.in_legend(rule),
            }
            success.plot(steps, [100 * success_rate(record, model, at) for at in steps], **look)
            rank.plot(steps, [median_rank(record, model, at) for at in steps], **look)
        role = "attacked" if model == group[0].cell.model else "victim"
        title = f"{model} ({role}) {success.get_title(loc='left')}"
        name_row([success], title)
        success.set(xlabel="iteration", ylabel="targeted success (%)")
        success.set_ylim(0, max(5, success.get_ylim()[1]))
        rank.set(xlabel="iteration", ylabel="median rank of the target", yscale="log")
        rank.yaxis.set_major_formatter("{x:g}")  # the default is math text, which is switched off
        rank.yaxis.set_minor_formatter(LogFormatter())
        legend(rank, width=30)
    one_scale(alike, rows, "y")
    return figure


def _at(record: Record, model: str, iteration: int | None) -> list[Transfer]:
    wanted = model, iterations(record)[-1] if iteration is None else iteration
    return [each for each in record.transfer if (each.model, each.iteration) == wanted]
