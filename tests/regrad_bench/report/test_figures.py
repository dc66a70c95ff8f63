import re
from dataclasses import replace
from itertools import combinations

import matplotlib.style
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.text import Text

from made_up_records import build_budgeted, exact_curve
from regrad_bench.records import Recipe, RuleSpec
from regrad_bench.report import bars, lines, style
from regrad_bench.report.figures import FIGURES
from regrad_bench.report.training import training_curves
from regrad_bench.report.views import as_shown


@pytest.fixture(autouse=True)
def report_style():
    with matplotlib.style.context(["default", style.RC]):
        yield


def row_labels(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def series(axes):
    """The points of each `errorbar` line."""
    return [container.lines[0].get_xydata().tolist() for container in axes.containers]


@pytest.mark.parametrize("name", FIGURES)
def test_with_thirty_cells_no_text_overlaps_or_is_clipped(
    name, thirty_records, make_record, make_pruned, make_attacked
):
    by_k = [
        make_record(rule=RuleSpec("topk", {"k": k, "scope": scope}), measures=[measure])
        for k in (5, 20, 80)
        for scope in ("example", "channel")
        for measure in ("speed", "accuracy")
    ]
    more = {
        "time_to_accuracy.png": [
            build_budgeted(
                exact_curve([0.6, 0.7, 0.8]), exact_curve([0.5, 0.6, top], 0.5), keep=top
            )
            for top in (0.7, 0.8, 0.9)
        ],
        "pruning.png": [
            make_pruned(),
            make_pruned("random"),
            make_pruned(model="mlp", measures=["speed"]),
        ],
        "accuracy.png": by_k,
        "against_k.png": by_k,
        "transfer.png": [make_attacked("dense", 3), make_attacked("pruned_weights", 9)],
    }
    figure = FIGURES[name](thirty_records + more.get(name, []))
    renderer = FigureCanvasAgg(figure).get_renderer()
    figure.get_layout_engine().execute(figure)
    parts = [*figure.texts, *figure.legends, *figure.axes]
    boxes = [part.get_tightbbox(renderer) for part in parts]
    for box in boxes:
        assert figure.bbox.contains(*box.min)
        assert figure.bbox.contains(*box.max)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_bars_show_the_medians_and_labels_name_only_what_differs(make_record):
    figure = bars.speedup_by_method([make_record(0.1, method="hooks"), make_record(0.25)])
    assert row_labels(figure) == ["keep=0.1, hooks", "keep=0.25, auto"]
    assert [bar.get_width() for bar in figure.axes[0].patches] == [5, 2]
    assert "resnet18" in figure.texts[1].get_text()


@pytest.mark.parametrize("draw", [bars.speedup_by_method, bars.peak_memory])
def test_bars_of_several_colours_have_a_key(make_record, draw):
    figure = draw([make_record(), make_record(method="stock autograd")])
    (key,) = figure.legends
    assert [text.get_text() for text in key.get_texts()] == ["method: auto", "stock autograd"]
    colours = [bar.get_facecolor() for bar in figure.axes[0].patches]
    assert [patch.get_facecolor() for patch in key.get_patches()] == colours
    assert not draw([make_record(0.1), make_record(0.25)]).legends


def test_the_recipe_is_named_beside_a_timing_only_if_nothing_else_differs(make_record):
    longer = Recipe(9, 0.05, (0, 1))
    records = [make_record(), make_record(recipe=longer)]
    assert row_labels(bars.speedup_by_method(records)) == ["3 epochs", "9 epochs"]
    records = [make_record(), make_record(recipe=longer, model="mlp")]
    assert row_labels(bars.speedup_by_method(records)) == ["resnet18", "mlp"]


def test_time_and_memory_are_relative_to_the_dense_baseline(make_record):
    def widths(draw):
        return [bar.get_width() for bar in draw([make_record()]).axes[0].patches]

    assert widths(bars.step_time) == pytest.approx([0.3, 0.6, 0.1, 0.3, 0.3, 0.1])
    assert widths(bars.peak_memory) == pytest.approx([0.75])


def test_a_line_joins_only_cells_that_differ_in_the_share_kept(make_record):
    strangers = [
        make_record(0.5, batch=8),
        make_record(0.5, layers=("layer1.*",)),
        make_record(0.5, rule=RuleSpec("topk", {"keep": 0.5, "scope": "map"})),
        make_record(0.5, rule=RuleSpec("topk", {"k": 3})),
        make_record(0.5, method="hooks"),
    ]
    assert lines.speedup_by_fraction([make_record(), *strangers]) is None
    figure = lines.speedup_by_fraction([make_record(0.25), *strangers, make_record(0.1)])
    assert len(figure.axes) == 2
    assert series(figure.axes[0]) == [[[10, 5], [25, 2]]]


@pytest.mark.parametrize("keeps", [("top", "half"), (0, 0.5), (10, 20)])
def test_a_keep_that_is_no_share_has_no_line(make_record, keeps):
    records = [make_record(rule=RuleSpec("mine.py:Rule", {"keep": keep})) for keep in keeps]
    assert lines.speedup_by_fraction(records) is None


def test_accuracy_is_drawn_beside_its_own_dense_baseline(make_record):
    figure = lines.accuracy_by_speedup([make_record(), make_record(0.1, data="mnist")])
    np.testing.assert_allclose(series(figure.axes[0]), [[[1, 90]], [[2, 82.5]]])
    np.testing.assert_allclose(series(figure.axes[3]), [[[1, 90]], [[1.5, 75]]])


def test_training_curves_are_means_with_bands_and_dense_is_drawn_once_on_top(make_record):
    loss, _ = training_curves([make_record(0.1), make_record(0.25)]).axes
    *rules, dense = loss.lines
    assert (len(rules), dense.get_color()) == (2, style.DENSE)
    assert all(dense.zorder > line.zorder for line in rules)
    first_epoch = [2 / (1.9 + seed / 9) for seed in (0, 1)]
    assert dense.get_ydata()[0] == pytest.approx(np.mean(first_epoch))
    band = loss.collections[-1].get_paths()[0].vertices
    assert sorted({y for x, y in band if x == 1}) == pytest.approx(sorted(first_epoch))


def test_a_diverged_training_is_drawn_apart_from_the_mean(make_record):
    record = make_record()
    good, bad = record.accuracy.rule.trainings
    bad = replace(bad, diverged=True, curve=bad.curve[:1])
    scores = replace(record.accuracy.rule, trainings=(good, bad))
    figure = training_curves([replace(record, accuracy=replace(record.accuracy, rule=scores))])
    apart, mean, _ = figure.axes[0].lines
    assert list(apart.get_ydata()) == [bad.curve[0].train_loss]
    assert list(mean.get_ydata()) == [point.train_loss for point in good.curve]


@pytest.mark.parametrize("name", ["training.png", "accuracy_vs_speedup.png", "step_time.png"])
def test_a_method_is_named_only_beside_another(make_record, name):
    def methods(*records):
        figure = FIGURES[name](as_shown(records))
        texts = [text.get_text() for text in figure.findobj(Text) if text not in figure.texts]
        return sorted(set(re.findall(r"\b(auto|hooks|method)\b", " ".join(texts))))

    baseline = make_record(rule=RuleSpec("dense", {"compile": True}))
    assert methods(baseline) == methods(make_record(), make_record(0.1), baseline) == []
    assert methods(make_record(), make_record(method="hooks"))[:2] == ["auto", "hooks"]


def test_panels_of_one_quantity_have_one_scale_unless_the_tasks_are_a_users(make_record):
    records = [make_record(0.05), make_record(0.5, model="mlp")]
    panels = lines.accuracy_by_speedup(records).axes
    assert len({(axes.get_xlim(), axes.get_ylim()) for axes in panels}) == 1
    assert panels[-1].get_xlim()[1] > 12 and panels[-1].get_ylim()[0] < 72.5
    assert len({axes.get_xlim() for axes in bars.speedup_by_method(records).axes}) == 1
    own = [make_record(n / 10, task=f"t{n}", size=0) for n in (1, 2)]
    assert len({axes.get_ylim() for axes in training_curves(own).axes}) == 4


@pytest.mark.parametrize(("values", "scale"), [((2, 4, 8), "linear"), ((0.01, 0.1, 1), "log")])
def test_accuracy_is_drawn_against_any_number_of_any_rule(make_record, values, scale):
    def cell(keep, **settings):
        return make_record(keep, rule=RuleSpec("mine.py:R", settings), measures=["accuracy"])

    records = [cell(n / 10, bits=bits, fast=True) for n, bits in enumerate(values, start=1)]
    (axes,) = FIGURES["against_setting.png"]([*records, cell(0.1, bits="all", fast=False)]).axes
    assert (axes.get_xlabel(), axes.get_xscale()) == ("bits", scale)
    np.testing.assert_allclose(series(axes), [list(zip(values, (75, 80, 85), strict=True))])
    assert (
        FIGURES["against_setting.png"]([records[0], cell(0.2, bits=values[0], fast=False)]) is None
    )


def test_time_to_accuracy_shows_each_budget_and_where_the_speedup_is_read():
    dense = exact_curve([0.6, 0.7, 0.8])
    record = build_budgeted(dense, exact_curve([0.55, 0.65, 0.75], cost=0.5))
    (axes,) = FIGURES["time_to_accuracy.png"]([record]).axes
    expected = [[[0.25, 60], [0.5, 70], [1, 80]], [[0.125, 55], [0.25, 65], [0.5, 75]]]
    np.testing.assert_allclose(series(axes), expected)
    np.testing.assert_allclose(axes.lines[-2].get_xydata(), [[0.5**0.5, 75], [0.5, 75]])
    _, entry = legend_colours(axes)
    assert re.fullmatch(r"topk, keep=0.25: 1.41× \(.*\) at 75.0%, falls short of dense", entry)


def test_a_rule_keeps_its_colour_between_figures_and_shares_it_in_no_panel(make_record):
    records = [make_record(n / 20, measures=["speed"]) for n in range(1, 10)] + [make_record(0.9)]
    panels = [
        {line.get_label(): line.get_color() for line in axes.lines}
        for axes in lines.cosine_by_layer(records).axes
    ]
    assert all(len(set(panel.values())) == len(panel) for panel in panels)
    colours = {label: colour for panel in panels for label, colour in panel.items()}
    assert len(colours) == 1 + len(records)
    trained = training_curves(records).axes[0].lines[0]
    assert trained.get_color() == colours["topk, keep=0.9"]


def test_two_methods_of_a_users_own_differ_and_keep_their_colours(make_record):
    records = [make_record(0.1, method="mine.py:B", measures=[])] + [
        make_record(keep, method=f"mine.py:{name}") for name in "AB" for keep in (0.1, 0.25)
    ]
    sweeps = lines.speedup_by_fraction(records).axes[0].containers
    first, second = (to_rgba(sweep.lines[0].get_color()) for sweep in sweeps)
    shown = [bar.get_facecolor() for bar in bars.speedup_by_method(records).axes[0].patches]
    assert first != second
    assert shown == [first, second] * 2


def legend_colours(axes):
    legend = axes.get_legend()
    names = [" ".join(text.get_text().split()) for text in legend.get_texts()]
    return {name: key.get_color() for name, key in zip(names, legend.legend_handles, strict=True)}


def test_a_line_against_k_keeps_its_colour_between_panels(make_record):
    records = [
        make_record(rule=RuleSpec("topk", {"k": k, "scope": scope}), batch=batch)
        for batch, scopes in ((10, ["map", "channel"]), (50, ["channel", "map"]))
        for scope in scopes
        for k in (5, 20)
    ]
    first, second = map(legend_colours, FIGURES["against_k.png"](records).axes[1::2])
    assert first == second
    assert len(set(first.values())) == 3


def test_each_method_and_recipe_has_its_own_line_against_k(make_record):
    records = [
        make_record(rule=RuleSpec("topk", {"k": k}), method=method, recipe=Recipe(epochs, 1, (0,)))
        for method, epochs in (("hooks", 3), ("auto", 3), ("auto", 9))
        for k in (5, 20)
    ]
    assert list(legend_colours(FIGURES["against_k.png"](records).axes[1]))[1:] == [
        "topk, hooks, 3 epochs",
        "topk, auto, 3 epochs",
        "topk, auto, 9 epochs",
    ]


def test_a_method_is_named_only_beside_another_that_is_drawn(make_record):
    drawn = [make_record(keep) for keep in (0.1, 0.2)]
    others = [make_record(model="mlp", method="hooks", measures=["speed"])]
    figure = FIGURES["against_setting.png"]([*drawn, *others])
    assert list(legend_colours(figure.axes[1])) == ["dense", "topk"]


def test_transfer_is_drawn_by_model_with_plain_numbers(make_attacked):
    figure = FIGURES["transfer.png"]([make_attacked("dense", 3)])
    FigureCanvasAgg(figure).draw()
    assert [axes.lines[0].get_ydata()[-1] for axes in figure.axes] == pytest.approx([100, 1, 15, 9])
    labels = [label for axes in figure.axes for label in axes.get_yticklabels(which="both")]
    assert not any("$" in label.get_text() for label in labels)


def test_transfer_has_a_panel_for_a_victim_of_a_later_cell(make_attacked):
    second = make_attacked("pruned_weights", 9)
    renamed = [replace(each, model=each.model.replace("victim", "vit")) for each in second.transfer]
    figure = FIGURES["transfer.png"]([make_attacked("dense", 3), replace(second, transfer=renamed)])
    assert [len(axes.lines) for axes in figure.axes[::2]] == [2, 1, 1]


def test_accuracy_names_the_model_and_marks_the_mean_where_it_is(make_record):
    (axes,) = FIGURES["accuracy.png"]([make_record(measures=["accuracy"])]).axes
    assert row_labels(axes.figure) == ["resnet18, topk, keep=0.25"]
    assert axes.lines[-1].get_xydata()[0] == pytest.approx([82.5, 0])
    assert [label.get_text() for label in axes.child_axes[0].get_yticklabels()] == ["82.50"]


def test_accuracy_has_one_scale_for_a_data_set_with_timed_cells_and_dense_baselines(make_record):
    untimed = make_record(0.1, measures=["accuracy"], recipe=Recipe(9, 0.05, (0, 1)), batch=8)
    records = [make_record(), untimed, make_record(data="mnist")]
    axes, _ = FIGURES["accuracy.png"](records).axes
    assert row_labels(axes.figure) == [
        "resnet18, topk, keep=0.25, batch 64, 3 epochs",
        "resnet18, topk, keep=0.1, batch 8, 9 epochs",
    ]
    assert "lr 0.05" in axes.figure.texts[1].get_text()
    _, baseline, seeds, *_ = axes.lines
    assert baseline.get_xydata().tolist() == [[90, 0]]
    assert seeds.get_color() == style.rule_colours(records)["topk, keep=0.1"]
    assert FIGURES["accuracy.png"]([make_record()]) is None


@pytest.mark.parametrize("name", FIGURES)
def test_a_name_that_starts_with_an_underscore_stays_in_the_legend(
    make_record, make_attacked, name
):
    def mentions(file):
        records = [make_attacked(f"{file}:Rule", hits=3)]
        for keep, epochs in ((0.1, 3), (0.5, 3), (0.5, 6)):
            rule, recipe = RuleSpec(f"{file}:Rule", {"keep": keep}), Recipe(epochs, 0.05, (0, 1))
            records.append(make_record(keep, rule=rule, method=f"{file}:Method", recipe=recipe))
        curves = exact_curve([0.6, 0.7, 0.8]), exact_curve([0.6, 0.7, 0.8], 0.5)
        figure = FIGURES[name]([*records, build_budgeted(*curves, rule=rule)])
        return [t.get_text().count("mine") for t in figure.findobj(Text)] if figure else []

    assert mentions("_mine.py") == mentions("xmine.py")


def test_a_shared_scale_of_accuracy_leaves_room_for_the_outer_dots():
    curves = {str(score): exact_curve([score], budgets=[1]) for score in (0.6, 0.85)}
    cells = [build_budgeted(each, each, data=name) for name, each in curves.items()]
    figure = FIGURES["accuracy.png"]([replace(each, speed=None) for each in cells])
    figure.draw_without_rendering()
    assert len(figure.axes) == 2
    for axes in figure.axes:
        dots = axes.lines[0].get_window_extent()
        assert axes.bbox.x0 < dots.x0 and dots.x1 < axes.bbox.x1
