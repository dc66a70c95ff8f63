"""Accuracy against the time that training takes: steps × the measured time of a step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrad_bench.records import Recipe, Record, Scores
from regrad_bench.report import style
from regrad_bench.report.captions import Caption, place_captions
from regrad_bench.report.labels import grouped, rule_words
from regrad_bench.report.panels import legend, panel_rows

SCHEDULE = ("epochs", "lr", "seeds")  # the part of a recipe that a point names
VARYING = ("rule", "method", "layers", *SCHEDULE)
MARGIN = 0.005  # the target lies this far below the best dense accuracy
ZOOM = 0.02  # the second panel leaves out what is further below the target
MAX_RULES = len(style.RULE_COLOURS)


@dataclass(frozen=True)
class Point:
    name: str  # "dense", or the rule with whatever else sets the cell apart
    recipe: Recipe
    seconds: float
    scores: Scores

    @property
    def validation(self) -> float:
        """At the end of training, the mean over the seeds."""
        trainings = self.scores.trainings
        return fmean(0 if t.diverged else t.curve[-1].validation_accuracy for t in trainings)


def frontiers(records: Sequence[Record]) -> list[tuple[list[Record], list[Point]]]:
    """Each group of cells that differ in rule and schedule alone, with its points, quickest first.

    A group with one schedule has no frontier. The schedule does not change the time of a step, so
    a rule that was timed once is timed for all of them, on whatever machine they were trained.
    Pruning is left out, since its steps get shorter.
    """
    found = []
    of_one_size = [r for r in records if r.status == "ok" and r.pruning is None]
    for alike in grouped(of_one_size, *VARYING, "cpu", "threads"):
        for timed in grouped([record for record in alike if record.speed], *VARYING):
            machine = timed[0].environment
            group = timed + [replace(r, environment=machine) for r in alike if not r.speed]
            points = _points(group)
            if len({(point.recipe.epochs, point.recipe.lr) for point in points}) > 1:
                found.append((group, sorted(points, key=lambda point: point.seconds)))
    return found


def target(points: Sequence[Point]) -> float:
    """The validation accuracy to reach, from the dense settings with the most seeds."""
    dense = [point for point in points if point.name == "dense"]
    best = max(dense, key=lambda point: (len(point.recipe.seeds), point.validation))
    return best.validation - MARGIN - 1e-9  # a tie reaches it, however the means were rounded


def _points(group: Sequence[Record]) -> list[Point]:
    dense_step = median(record.speed.dense.total for record in group if record.speed)
    points: dict[tuple[str, int, float], Point] = {}
    by_setting = grouped(group, *SCHEDULE)
    variants = Counter(rule_words(cells[0]) for cells in by_setting)
    for cells in by_setting:
        speedups = [record.speed.step.median for record in cells if record.speed]
        for record in cells:
            if (accuracy := record.accuracy) is None:
                continue
            recipe, seconds = record.cell.recipe, accuracy.steps * dense_step
            found = [Point("dense", recipe, seconds, accuracy.dense)]
            if speedups and rule_words(record) != "dense":
                name = _name(record, variants[rule_words(record)])
                found.append(Point(name, recipe, seconds / median(speedups), accuracy.rule))
            for point in found:  # of one setting, the one with the most seeds
                key = point.name, recipe.epochs, recipe.lr
                points[key] = max(point, points.get(key, point), key=lambda p: len(p.recipe.seeds))
    return list(points.values())


def _name(record: Record, variants: int) -> str:
    """`variants` counts the methods and choices of layers that the record's rule has."""
    if variants == 1:
        return rule_words(record)
    return " ".join([f"{rule_words(record)}, {record.cell.method}", *record.cell.layers])


def time_to_accuracy(records: Sequence[Record]) -> Figure | None:
    if not (found := frontiers(records)):
        return None
    by_name = [_by_name(points) for _, points in found]
    note = (
        "Up and to the left is better. Time is steps × the measured time of a step. "
        "A hollow point has one seed, a filled one several."
    )
    note += style.cut_note(MAX_RULES, max(map(len, by_name)) - 1, "rules of a panel")
    groups = [group for group, _ in found]
    figure, rows = panel_rows("Time to accuracy", note, groups, VARYING, trained=True, height=4.2)
    by_rule = style.rule_colours(records)
    captions: dict[Axes, list[Caption]] = {}
    for (_, points), series, (whole, zoomed) in zip(found, by_name, rows, strict=False):
        goal = target(points)
        colours = style.told_apart(list(series)[: 1 + MAX_RULES], by_rule)
        for name, colour in colours.items():
            own = series[name]
            close = [point for point in own if point.validation > goal - ZOOM]
            _plot(whole, own, name, colour)
            _plot(zoomed, close, name, colour)
            captions.setdefault(zoomed, []).extend(_captions(close, colour))
        for axes in whole, zoomed:
            label = f"target: best dense − {100 * MARGIN:g}"
            axes.axhline(100 * goal, color=style.DENSE, linestyle=":", label=label)
            axes.set(xlabel="training time (s)", ylabel="validation accuracy (%)")
            axes.margins(0.15)
        zoomed.set_title("Near the target, with epochs and learning rate")
        legend(zoomed)
    place_captions(figure, captions)
    return figure


def _by_name(points: Sequence[Point]) -> dict[str, list[Point]]:
    """Dense first, then the rules by their quickest point."""
    series: dict[str, list[Point]] = {"dense": []}
    for point in points:
        series.setdefault(point.name, []).append(point)
    return series


def _captions(points: Sequence[Point], colour: str) -> list[Caption]:
    """Points that coincide share one."""
    together: dict[tuple[int, int], list[Point]] = {}
    for point in points:
        place = point.recipe.epochs, round(point.validation / 0.002)
        together.setdefault(place, []).append(point)
    captions = []
    for first, *others in together.values():
        rates = " or ".join(f"{point.recipe.lr:g}" for point in (first, *others))
        text = style.wrap(f"{first.recipe.epochs} ep, {rates}", 30, max_lines=1)
        captions.append(Caption(text, (first.seconds, 100 * first.validation), colour))
    return captions


def _plot(axes: Axes, points: Sequence[Point], name: str, colour: str) -> None:
    """Every point, and a line through those that no quicker one beats."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.seconds, -point.validation)):
        if not front or point.validation >= front[-1].validation:
            front.append(point)
    axes.plot(*_coordinates(front), color=colour, linewidth=2, label=style.in_legend(name))
    for several, face in ((True, colour), (False, "white")):
        alike = [point for point in points if (len(point.recipe.seeds) > 1) == several]
        axes.plot(*_coordinates(alike), "o", color=colour, markerfacecolor=face, markersize=7)


def _coordinates(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    return [point.seconds for point in points], [100 * point.validation for point in points]
