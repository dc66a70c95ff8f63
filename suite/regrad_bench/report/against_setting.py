"""Accuracy and speed against a rule's numeric setting."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from regrad_bench.records import Record
from regrad_bench.report import style
from regrad_bench.report.labels import (
    RECIPE,
    dense_name,
    grouped,
    has_methods,
    joined,
    printable,
    rule_settings,
    settings,
    shared,
)
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.panels import legend, one_scale, panel_rows

WITHIN = ("rule", "method", "threads", *RECIPE)
MAX_LINES = len(style.RULE_COLOURS)
LOG_RATIO = 8  # values that span it get a logarithmic axis
NOTE = "Whiskers: the standard deviation over seeds, and the 95% interval of a speed-up."

Lines = dict[str, list[Record]]  # by name, in the order of the setting
_Sweep = tuple[str, list[Record]]  # the setting's key, and comparable cells


def against_k(records: Sequence[Record]) -> Figure | None:
    """Top-k's own figure, which is drawn for timings alone too."""
    top_k = [record for record in records if record.cell.rule.name == "topk"]
    return _figure("Accuracy and speed against k", _sweeps(top_k, "rule.k"))


def against_setting(records: Sequence[Record]) -> Figure | None:
    """Every other number that varies among trained cells of one rule."""
    sweeps = []
    for key in dict.fromkeys(key for r in records if r.accuracy for key in rule_settings(r)):
        others = [r for r in records if (r.cell.rule.name, key) != ("topk", "rule.k")]
        sweeps += [sweep for sweep in _sweeps(others, key) if _has_trained_line(*sweep)]
    return _figure("Accuracy against a rule's setting", sweeps)


def _has_trained_line(key: str, group: Sequence[Record]) -> bool:
    lines = _lines(group, key, has_methods(group)).values()
    return any(len({_value(r, key) for r in line if r.accuracy}) > 1 for line in lines)


def _sweeps(records: Sequence[Record], key: str) -> list[_Sweep]:
    """A timed cell and a trained one are drawn together, whatever their recipes and threads."""
    having = [
        record
        for record in records
        if type(rule_settings(record).get(key)) in (int, float)
        and (record.accuracy or record.speed)
    ]
    return [(key, g) for g in grouped(having, *WITHIN) if len({_value(r, key) for r in g}) > 1]


def _figure(title: str, sweeps: Sequence[_Sweep]) -> Figure | None:
    if not sweeps:
        return None
    groups = [group for _, group in sweeps]
    several_methods = has_methods([record for group in groups for record in group])
    by_row = [_lines(group, key, several_methods) for key, group in sweeps]
    measures = [m for m in ("accuracy", "speed") if any(getattr(r, m) for g in groups for r in g)]
    usual = style.colours_in_turn(name for lines in by_row for name in lines)
    most = max(map(len, by_row))
    note = NOTE + style.cut_note(MAX_LINES, most, "lines of a panel")
    figure, rows = panel_rows(title, note, groups, WITHIN, trained=False, columns=len(measures))
    for (key, group), lines, row in zip(sweeps, by_row, rows, strict=False):
        colours = style.told_apart(list(lines)[:MAX_LINES], usual)
        values = sorted({_value(record, key) for record in group})
        for measure, axes in zip(measures, row, strict=True):
            plot = _plot_accuracy if measure == "accuracy" else _plot_speed
            plot(axes, group, {colour: lines[name] for name, colour in colours.items()}, key)
            if values[0] > 0 and values[-1] >= LOG_RATIO * values[0]:
                style.log_axis(axes, values)
                axes.set_xlim(values[0] / 1.3, values[-1] * 1.3)
            elif all(value.is_integer() for value in values):
                axes.locator_params("x", integer=True)
            axes.set_xlabel(printable(key.rpartition(".")[2]))
            if not any(getattr(record, measure) for record in group):
                axes.set_yticks([])
                axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        entries = {dense_name(group[0]): Line2D([], [], color=style.DENSE, linestyle="--")}
        entries |= {name: Line2D([], [], color=c, marker="o") for name, c in colours.items()}
        legend(row[-1], entries, width=30)
    one_scale(groups, rows, "y")
    return figure


def _lines(group: Sequence[Record], key: str, several_methods: bool) -> Lines:
    """Each recipe has its own. Of two cells at one value, the one with more seeds is drawn."""
    trained = [record for record in group if record.accuracy]
    recipe = set(RECIPE).difference(shared(trained), ["seeds"]) if trained else set()
    always = {"rule", "method"} if several_methods else {"rule"}
    lines: Lines = {}
    for record in sorted(group, key=lambda r: (_value(r, key), len(r.cell.recipe.seeds))):
        named = always | recipe if record.accuracy else always
        words = settings(record, [key]).items()
        name = joined({each: text for each, text in words if each.partition(".")[0] in named})
        lines.setdefault(name, []).append(record)
    return lines


def _plot_accuracy(axes: Axes, group: Sequence[Record], by_colour: Lines, key: str) -> None:
    metric = ShownMetric.of(*group)
    for colour, line in by_colour.items():
        scores = {_value(r, key): r.accuracy.rule for r in line if r.accuracy}
        means = [metric.scale * each.mean for each in scores.values()]
        spreads = [metric.scale * (each.std or 0) for each in scores.values()]
        axes.errorbar(list(scores), means, spreads, marker="o", color=colour)
    for mean in dict.fromkeys(r.accuracy.dense.mean for r in group if r.accuracy):
        axes.axhline(metric.scale * mean, color=style.DENSE, linestyle="--", linewidth=1)
    axes.set_ylabel(metric.axis())


def _plot_speed(axes: Axes, group: Sequence[Record], by_colour: Lines, key: str) -> None:
    style.dense_line(axes, vertical=False)
    for colour, line in by_colour.items():
        speedups = {_value(r, key): r.speed.backward for r in line if r.speed}
        medians = [each.median for each in speedups.values()]
        whiskers = style.whiskers(list(speedups.values()))
        axes.errorbar(list(speedups), medians, whiskers, marker="o", color=colour)
    # A ratio: on one linear scale, a gain of 15× in one panel would hide a loss of 2× in the next.
    axes.set(ylabel="backward pass speed-up (×)")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.45), max(high, 2.2))


def _value(record: Record, key: str) -> float:
    return float(rule_settings(record)[key])
