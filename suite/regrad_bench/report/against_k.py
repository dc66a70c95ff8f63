"""Top-k's accuracy and speed, against k."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from regrad_bench.records import Record
from regrad_bench.report import style
from regrad_bench.report.labels import RECIPE, grouped, settings, shared
from regrad_bench.report.panels import legend, panel_rows

WITHIN = ("rule", "method", "threads", *RECIPE)
MAX_LINES = len(style.RULE_COLOURS)

Lines = dict[str, list[Record]]  # by name, in the order of k


def against_k(records: Sequence[Record]) -> Figure | None:
    """A timed cell and a trained one are drawn together, whatever their recipes and threads."""
    top_k = [record for record in records if record.cell.rule.name == "topk"]
    with_k = [r for r in top_k if "k" in r.cell.rule.settings and (r.accuracy or r.speed)]
    groups = [group for group in grouped(with_k, *WITHIN) if len(set(map(_k, group))) > 1]
    if not groups:
        return None
    several_methods = "method" not in shared(with_k)
    by_group = [_lines(group, several_methods) for group in groups]
    usual = style.colours_in_turn(name for lines in by_group for name in lines)
    note = "Whiskers: the deviation of accuracy over seeds, and the 95% interval of a speed-up."
    note += style.cut_note(MAX_LINES, max(map(len, by_group)), "lines of a panel")
    figure, rows = panel_rows("Accuracy and speed against k", note, groups, WITHIN, trained=False)
    for group, lines, (accuracy, speed) in zip(groups, by_group, rows, strict=False):
        style.dense_line(speed, vertical=False)
        entries = {"dense": speed.lines[0]}
        for name, colour in style.told_apart(list(lines)[:MAX_LINES], usual).items():
            _plot_line(accuracy, speed, lines[name], colour)
            entries[name] = Line2D([], [], color=colour, marker="o")
        for mean in dict.fromkeys(r.accuracy.dense.mean for r in group if r.accuracy):
            accuracy.axhline(100 * mean, color=style.DENSE, linestyle="--", linewidth=1)
        ks = sorted(set(map(_k, group)))
        for axes, name in ((accuracy, "test accuracy (%)"), (speed, "backward pass speed-up (×)")):
            style.log_axis(axes, ks)
            axes.set(xlabel="k", ylabel=name, xlim=(ks[0] / 1.3, ks[-1] * 1.3))
        for axes, measure, absent in ((accuracy, "accuracy", "trained"), (speed, "speed", "timed")):
            if not any(getattr(record, measure) for record in group):
                axes.set_yticks([])
                axes.text(0.5, 0.5, f"not {absent}", ha="center", transform=axes.transAxes)
        speed.set_ylim(bottom=0)
        legend(speed, entries, width=30)
    return figure


def _lines(group: Sequence[Record], several_methods: bool) -> Lines:
    """Each recipe has its own. Of two cells at one k, the one with more seeds is drawn."""
    trained = [record for record in group if record.accuracy]
    recipe = set(RECIPE).difference(shared(trained), ["seeds"]) if trained else set()
    always = {"rule", "method"} if several_methods else {"rule"}
    lines: Lines = {}
    for record in sorted(group, key=lambda r: (_k(r), len(r.cell.recipe.seeds))):
        named = always | recipe if record.accuracy else always
        words = settings(record, ["rule.k"])
        name = ", ".join(text for key, text in words.items() if key.partition(".")[0] in named)
        lines.setdefault(name, []).append(record)
    return lines


def _plot_line(accuracy: Axes, speed: Axes, line: Sequence[Record], colour: str) -> None:
    scores = {_k(r): r.accuracy.rule for r in line if r.accuracy}
    means = [100 * each.mean for each in scores.values()]
    spreads = [100 * (each.std or 0) for each in scores.values()]
    accuracy.errorbar(list(scores), means, spreads, marker="o", color=colour)
    speedups = {_k(r): r.speed.backward for r in line if r.speed}
    medians = [each.median for each in speedups.values()]
    whiskers = style.whiskers(list(speedups.values()))
    speed.errorbar(list(speedups), medians, whiskers, marker="o", color=colour)


def _k(record: Record) -> int:
    return int(record.cell.rule.settings["k"])
