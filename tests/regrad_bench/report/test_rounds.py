"""Cells in which no method runs: pruning, and the dense baseline."""

from dataclasses import replace

import pytest

from made_up_records import build_budgeted, exact_curve
from regrad_bench.records import RuleSpec
from regrad_bench.report import figures, style
from regrad_bench.report.markdown import render_markdown
from regrad_bench.report.rounds import pruning_by_round
from regrad_bench.report.summary import summary_table


def test_the_figure_shows_costs_as_shares_of_dense_and_accuracy_by_round(make_pruned):
    panels = pruning_by_round([make_pruned()]).axes
    assert [list(axes.lines[0].get_ydata()) for axes in panels] == [
        pytest.approx(values)
        for values in (
            [100, 50, 25],
            [100, 90, 40],
            [100, 100 / 1.5, 100 / 1.5],
            [100, 75, 75],
            [90, 80, 70],
        )
    ]
    assert list(panels[-1].lines[-1].get_ydata()[1:]) == [50, 50]


def test_a_panel_says_so_if_it_was_not_measured(make_pruned):
    panels = pruning_by_round([make_pruned(measures=["memory"])]).axes
    assert [[text.get_text() for text in axes.texts] for axes in panels] == [
        [],
        [],
        ["not measured"],
        [],
    ]


def test_the_report_has_a_row_for_each_round_and_the_summary_the_last(make_pruned, make_record):
    records = [make_pruned(), make_record()]
    section = render_markdown(records, {}).partition("## Pruning by round")[2]
    rows = [line.split("|")[3:-1] for line in section.splitlines() if line.startswith("| resnet")]
    dense, _, last = ([text.strip() for text in row] for row in rows)
    assert dense == ["0", "4,000", "10.0", "100.0", "–", "200.0", "–", "90.0 ± 1.0"]
    assert last == [
        *("2", "1,000", "4.0", "70.0", "1.50× (1.40–1.60)", "150.0", "50.0 ± 1.0", "70.0 ± 1.0")
    ]
    summary = summary_table(records)[["parameters", "flops", "dense_parameters", "dense_flops"]]
    assert summary.iloc[0].tolist() == [1000, 4 * 10**6, 4000, 10**7]
    assert summary.iloc[1].isna().all()


def test_pruning_has_no_time_to_accuracy_since_its_steps_differ(make_pruned):
    budgeted = build_budgeted(exact_curve([0.6, 0.7, 0.8]), exact_curve([0.6, 0.7, 0.8], 0.5))
    records = [replace(make_pruned(), accuracy=budgeted.accuracy)]
    assert "Time to accuracy" not in render_markdown(records, {})
    assert figures.FIGURES["time_to_accuracy.png"](records) is None


def test_a_dense_baseline_is_not_shown_under_a_method(make_record, tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(style, "save", lambda figure, path: drawn.update({path.name: figure}))
    baseline = make_record(rule=RuleSpec("dense", {"autocast": True}), measures=["speed"])
    records = [make_record(measures=["speed"]), baseline]
    figures.write_figures(records, tmp_path)
    labels = [label.get_text() for label in drawn["speedup.png"].axes[0].get_yticklabels()]
    assert labels == ["topk, keep=0.25", "dense, autocast=True"]
    assert "| dense:autocast=True | stock autograd |" in render_markdown(records, {})
