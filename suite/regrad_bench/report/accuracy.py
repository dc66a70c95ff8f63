"""Figures of trainings that were not timed in the same cell."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from regrad_bench.records import Record
from regrad_bench.report import style
from regrad_bench.report.labels import RECIPE, differences, grouped, rule_words, settings
from regrad_bench.report.panels import legend, panel_rows

ROW_HEIGHT = 0.3  # inches


def accuracy_by_setting(records: Sequence[Record]) -> Figure | None:
    trained = [record for record in records if record.accuracy and not record.speed]
    if not (groups := grouped(trained, "rule", "method", "model")):
        return None
    note = "A dot for each seed. The bar and the number are their mean."
    note += style.cut_note(style.MAX_ROWS, max(map(len, groups)), "cells of a panel")
    groups = [group[: style.MAX_ROWS] for group in groups]
    height = 0.9 + ROW_HEIGHT * max(map(len, groups[: style.MAX_PANEL_ROWS]))
    within = ("rule", "method", "model")
    figure, rows = panel_rows(
        "Test accuracy", note, groups, within, trained=True, columns=1, height=height
    )
    for group, (axes,) in zip(groups, rows, strict=False):
        by_row = [record.accuracy.rule for record in group if record.accuracy]
        for row, scores in enumerate(by_row):
            values = [100 * training.test_accuracy for training in scores.trainings]
            axes.plot(values, [row] * len(values), "o", color=style.RULE_COLOURS[1], alpha=0.6)
        means = [100 * scores.mean for scores in by_row]
        axes.plot(means, range(len(group)), "|", color="black", markersize=13)
        style.write_values(axes, range(len(group)), [f"{mean:.2f}" for mean in means])
        labels = [
            f"{record.cell.model}, {rule_words(record)}, {other}"
            for record, other in zip(group, differences(group, ["rule", "model"]), strict=True)
        ]
        axes.set_yticks(range(len(group)), [style.wrap(x.strip(", "), 70, 2) for x in labels])
        axes.set(xlabel="test accuracy (%)", ylim=(len(group) - 0.5, -0.5))
        axes.margins(x=0.1)
    return figure


def against_k(records: Sequence[Record]) -> Figure | None:
    """A timed cell and a trained one are drawn together, whatever their recipes and threads."""
    within = ("rule", "method", "threads", *RECIPE)
    top_k = [record for record in records if record.cell.rule.name == "topk"]
    with_k = [r for r in top_k if "k" in r.cell.rule.settings and (r.accuracy or r.speed)]
    groups = [group for group in grouped(with_k, *within) if len(set(map(_k, group))) > 1]
    if not groups:
        return None
    note = "Whiskers: the deviation of accuracy over seeds, and the 95% interval of a speed-up."
    by_group = [grouped(group, "rule.k", "threads", *RECIPE) for group in groups]
    note += style.cut_note(len(style.RULE_COLOURS), max(map(len, by_group)), "lines of a panel")
    figure, rows = panel_rows("Accuracy and speed against k", note, groups, within, trained=False)
    for group, sweeps, (accuracy, speed) in zip(groups, by_group, rows, strict=False):
        style.dense_line(speed, vertical=False)
        for sweep, colour in zip(sweeps, style.RULE_COLOURS, strict=False):
            _plot_sweep(accuracy, speed, sorted(sweep, key=_k), colour)
        for mean in {r.accuracy.dense.mean for r in group if r.accuracy}:
            accuracy.axhline(100 * mean, color=style.DENSE, linestyle="--", linewidth=1)
        ks = sorted(set(map(_k, group)))
        for axes, name in ((accuracy, "test accuracy (%)"), (speed, "backward pass speed-up (×)")):
            axes.set(xscale="log", xlabel="k", ylabel=name, xlim=(ks[0] / 1.3, ks[-1] * 1.3))
            axes.set_xticks(ticks := style.spaced(ks), map(str, ticks))
            axes.xaxis.set_minor_locator(NullLocator())
        if not any(record.accuracy for record in group):
            accuracy.set_yticks([])
            accuracy.text(0.5, 0.5, "not trained", ha="center", transform=accuracy.transAxes)
        speed.set_ylim(bottom=0)
        legend(speed, width=30)
    return figure


def _plot_sweep(accuracy: Axes, speed: Axes, sweep: Sequence[Record], colour: str) -> None:
    words = settings(sweep[0], ["rule.k"])
    label = ", ".join(text for key, text in words.items() if key.startswith("rule"))
    scores = {_k(r): r.accuracy.rule for r in sweep if r.accuracy}
    means = [100 * each.mean for each in scores.values()]
    spreads = [100 * (each.std or 0) for each in scores.values()]
    accuracy.errorbar(list(scores), means, spreads, marker="o", color=colour)
    speedups = {_k(r): r.speed.backward for r in sweep if r.speed}
    medians = [each.median for each in speedups.values()]
    whiskers = style.whiskers(list(speedups.values()))
    speed.errorbar(list(speedups), medians, whiskers, marker="o", color=colour, label=label)


def _k(record: Record) -> int:
    return int(record.cell.rule.settings["k"])
