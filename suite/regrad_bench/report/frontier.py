"""Accuracy against the time that training takes: steps × the measured time of a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regrad_bench.records import Recipe, Record, Scores
from regrad_bench.report import style
from regrad_bench.report.labels import RECIPE, grouped, rule_words
from regrad_bench.report.panels import legend, panel_rows

VARYING = ("rule", "method", "layers", *RECIPE)
MARGIN = 0.005  # the target lies this far below the best dense accuracy
ZOOM = 0.02  # the second panel leaves out what is further below the target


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
    """Each group of cells that differ in rule and recipe alone, with its points, quickest first.

    A group with one recipe has no frontier. The recipe does not change the time of a step, so a
    rule that was timed once is timed for all its recipes, on whatever machine they were trained.
    """
    found = []
    for alike in grouped([r for r in records if r.status == "ok"], *VARYING, "cpu", "threads"):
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
    for cells in grouped(group, *RECIPE):
        speedups = [record.speed.step.median for record in cells if record.speed]
        for record in cells:
            if (accuracy := record.accuracy) is None:
                continue
            recipe, seconds = record.cell.recipe, accuracy.steps * dense_step
            found = [Point("dense", recipe, seconds, accuracy.dense)]
            if speedups and rule_words(record) != "dense":
                name = _name(record, group)
                found.append(Point(name, recipe, seconds / median(speedups), accuracy.rule))
            for point in found:  # of one setting, the one with the most seeds
                key = point.name, recipe.epochs, recipe.lr
                points[key] = max(point, points.get(key, point), key=lambda p: len(p.recipe.seeds))
    return list(points.values())


def _name(record: Record, group: Sequence[Record]) -> str:
    alike = [other for other in group if rule_words(other) == rule_words(record)]
    if len(grouped(alike, *RECIPE)) == 1:
        return rule_words(record)
    return " ".join([f"{rule_words(record)}, {record.cell.method}", *record.cell.layers])


def time_to_accuracy(records: Sequence[Record]) -> Figure | None:
    if not (found := frontiers(records)):
        return None
    note = (
        "Up and to the left is better. Time is steps × the measured time of a step. "
        "A hollow point has one seed, a filled one several."
    )
    groups = [group for group, _ in found]
    figure, rows = panel_rows("Time to accuracy", note, groups, VARYING, trained=True, height=4.2)
    colours = style.rule_colours(records)
    for (_, points), (whole, zoomed) in zip(found, rows, strict=True):
        goal = target(points)
        close = [point for point in points if point.validation > goal - ZOOM]
        for index, name in enumerate(dict.fromkeys(point.name for point in points)):
            colour = colours.get(name, f"C{index}")
            _plot(whole, [point for point in points if point.name == name], name, colour)
            _plot(zoomed, near := [point for point in close if point.name == name], name, colour)
            _label(zoomed, near, colour)
        for axes in whole, zoomed:
            label = f"target: best dense − {100 * MARGIN:g}"
            axes.axhline(100 * goal, color=style.DENSE, linestyle=":", label=label)
            axes.set(xlabel="training time (s)", ylabel="validation accuracy (%)")
            axes.margins(0.15)
        zoomed.set_title("Near the target, with epochs and learning rate")
        legend(zoomed)
    return figure


def _label(axes: Axes, points: Sequence[Point], colour: str) -> None:
    """Dense goes above its points and a rule below; points that coincide share a label."""
    together: dict[tuple[int, int], list[Point]] = {}
    for point in points:
        together.setdefault((point.recipe.epochs, round(point.validation / 0.002)), []).append(
            point
        )
    for first, *others in together.values():
        rates = " or ".join(f"{point.recipe.lr:g}" for point in (first, *others))
        axes.annotate(
            f"{first.recipe.epochs} ep, {rates}",
            (first.seconds, 100 * first.validation),
            (0, 8 if first.name == "dense" else -14),
            textcoords="offset points",
            ha="center",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            color=colour,
            size=8,
        )


def _plot(axes: Axes, points: Sequence[Point], name: str, colour: str) -> None:
    """Every point, and a line through those that no quicker one beats."""
    front = [
        point
        for point in points
        if not any(p.seconds <= point.seconds and p.validation > point.validation for p in points)
    ]
    line = [point.seconds for point in front], [100 * point.validation for point in front]
    axes.plot(*line, color=colour, linewidth=2, label=name)
    for point in points:
        place, recipe = (point.seconds, 100 * point.validation), point.recipe
        face = colour if len(recipe.seeds) > 1 else "white"
        axes.plot(*place, "o", color=colour, markerfacecolor=face, markersize=7)
