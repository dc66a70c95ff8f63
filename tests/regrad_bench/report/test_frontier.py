from dataclasses import replace
from pathlib import Path

import matplotlib.style
import pytest

from regrad_bench.records import Recipe, read_records
from regrad_bench.report.frontier import frontiers, target, time_to_accuracy
from regrad_bench.report.markdown import render_markdown
from regrad_bench.report.style import RC, rule_colours
from regrad_bench.report.views import as_shown


@pytest.fixture
def sweep(make_record):
    """A dense step takes 0.1 s and an epoch has 100 steps. Only the first cell is timed."""
    return [
        make_record(0.2, recipe=Recipe(3, 0.05, (0, 1))),
        make_record(0.2, recipe=Recipe(6, 0.05, (0, 1)), measures=["accuracy"]),
        make_record(0.4, recipe=Recipe(6, 0.05, (0, 1)), measures=["accuracy"]),
    ]


def test_time_is_steps_times_the_step_and_an_untimed_rule_has_no_point(sweep):
    ((_, points),) = frontiers(sweep)
    assert [point.name for point in points] == ["topk, keep=0.2", "dense"] * 2
    assert [point.seconds for point in points] == pytest.approx([20, 30, 40, 60])
    assert target(points) == pytest.approx(0.9 - 0.2 / 3 - 0.005)


def test_a_training_from_another_machine_takes_the_timed_ones_step(sweep):
    elsewhere = replace(sweep[1].environment, cpu="Another CPU", threads=1)
    ((_, points),) = frontiers([sweep[0], replace(sweep[1], environment=elsewhere)])
    assert [point.seconds for point in points] == pytest.approx([20, 30, 40, 60])


@pytest.mark.parametrize("other", [{"optimizer": "adam"}, {"augment": True}])
def test_another_kind_of_training_has_its_own_frontier_and_hides_no_point(sweep, other):
    recipes = [replace(record.cell.recipe, **other) for record in sweep]
    others = [replace(r, cell=replace(r.cell, recipe=recipes[at])) for at, r in enumerate(sweep)]
    assert [len(points) for _, points in frontiers(sweep + others)] == [4, 4]


def test_a_rule_has_its_colour_of_the_other_figures_unless_the_panel_has_that_already(
    sweep, make_record, make_pruned
):
    elsewhere = [make_record(n / 100, model="mlp") for n in range(1, 7)]
    records = [make_pruned(), sweep[0], *elsewhere, make_record(0.4), *sweep[1:]]
    usual = rule_colours(records)
    drawn = {line.get_label(): line.get_color() for line in time_to_accuracy(records).axes[0].lines}
    assert usual["topk, keep=0.2"] == usual["topk, keep=0.4"]
    assert drawn["topk, keep=0.2"] == usual["topk, keep=0.2"] != drawn["topk, keep=0.4"]


def test_in_the_readmes_figure_every_caption_is_there_and_lies_on_no_line():
    records = as_shown(read_records(Path(__file__).parents[3] / "results" / "frontier"))
    with matplotlib.style.context(["default", RC]):
        _, zoomed = time_to_accuracy(records).axes
    lines = [line for line in zoomed.lines if line.get_linestyle() != "None"]
    paths = [line.get_transform().transform_path(line.get_path()) for line in lines]
    boxes = [text.get_window_extent() for text in zoomed.texts]
    assert len(boxes) == 10
    assert not any(path.intersects_bbox(box, filled=False) for path in paths for box in boxes)


def test_one_recipe_has_no_frontier(sweep):
    assert time_to_accuracy(sweep[:1]) is None


def test_the_report_says_which_settings_reach_the_target(sweep):
    section = render_markdown(sweep, {}).partition("## Time to accuracy")[2]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("| ")][1:]
    assert [row[-2].strip() for row in rows] == ["no", "yes", "no", "yes"]
