"""Scores, tasks and labels, in each place that shows them."""

import re
from dataclasses import replace

import pytest
from matplotlib.text import Text

from made_up_records import build_budgeted, exact_curve
from regrad_bench import load_run
from regrad_bench.compare import compare_runs
from regrad_bench.errors import UserError
from regrad_bench.records import Recipe, RuleSpec, Scores
from regrad_bench.report.figures import FIGURES
from regrad_bench.report.labels import differences, rule_words
from regrad_bench.report.latex import render_latex
from regrad_bench.report.markdown import render_markdown
from regrad_bench.report.metric import ShownMetric
from regrad_bench.report.rule_labels import labelled
from regrad_bench.report.sharing import shareable
from regrad_bench.report.terminal import describe

DENSE = exact_curve([0.6, 0.7, 0.8])
OWN_TASK = dict.fromkeys(("task", "model", "data"), "mine.py:Text") | {"size": 0}


def perplexity(last=20, **settings):
    sides = exact_curve([40, 30, 20], spread=0.1), exact_curve([40, 30, last], 0.5, spread=0.1)
    return build_budgeted(*sides, "perplexity", False, **OWN_TASK | settings)


def everywhere(record):
    """The terminal's line, the Markdown, and the LaTeX with plain signs."""
    latex = "".join(render_latex([record]).values()).replace("$-$", "-").replace(r"\%", "%")
    latex = re.sub(r"\} \\\\\n[ &]*\{\\scriptsize", "", latex)  # small print, back on one line
    return describe(record), render_markdown([record], {}), latex


def test_a_change_has_its_interval_and_test_size_and_a_shortfall_is_said(make_run):
    record = build_budgeted(DENSE, exact_curve([0.55, 0.65, 0.75], cost=0.5))
    for text in everywhere(record):  # the seeds' differences deviate by 0.4, and t is 4.3
        for words in ("-5.0", "(-6.0 to -4.0)", "2,000 test", "1.41", "at 75.0%, falls short of"):
            assert words in text
    row = load_run(make_run(record)).iloc[0]
    assert (row.accuracy_change, row.test_size) == pytest.approx((-0.05, 2000))
    assert row.accuracy_change_low == pytest.approx(-0.05 - 4.303 * 0.004 / 3**0.5, rel=1e-3)
    assert row.speedup_to_accuracy_low < row.speedup_to_accuracy < row.speedup_to_accuracy_high
    assert (row.speedup_to_accuracy, row.speedup_read_at) == pytest.approx((2**0.5, 0.75))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ([0.6, 0.7, 0.799], "at 79.9%, within the noise of dense"),
        ([0.85, 0.9, 0.95], r"8.00× or more \(\S+–∞\)"),
        ([0.3, 0.4, 0.5], r"0.50× or less \(0.00–"),
    ],
)
def test_what_the_curves_leave_open_is_said(rule, words):
    for text in everywhere(build_budgeted(DENSE, exact_curve(rule, cost=0.5)))[:2]:
        assert re.search(words, text)


@pytest.mark.parametrize(
    ("std", "text"), [(0, "31.0"), (1e-9, "31.0"), (0.0003, "31.0 ± 0.03"), (0.012, "31.0 ± 1.2")]
)
def test_no_deviation_is_shown_as_zero(std, text):
    assert ShownMetric().scores(Scores(0.31, std, ())) == text


def test_seeds_that_agree_give_no_interval_of_zero_width():
    dense, rule = (exact_curve([0.6, 0.7, 0.8], cost, spread=0) for cost in (None, 0.5))
    for text in everywhere(build_budgeted(dense, rule)):
        assert "alike on every" in text and not re.search(r"(±|pm\}) 0\.0|0\.0 to", text)


def test_an_older_record_says_what_its_interval_covers(make_record):
    record = make_record()
    first, second = record.accuracy.rule.trainings
    rule = replace(record.accuracy.rule, trainings=(first, replace(second, test_accuracy=0.835)))
    line = describe(replace(record, accuracy=replace(record.accuracy, rule=rule)))
    assert line.endswith("-7.0 points (-13.4 to -0.6, over seeds alone)")


def test_a_tasks_metric_has_its_own_name_scale_and_direction(make_record):
    record = perplexity(25)
    for text in everywhere(record):
        assert "perplexity" in text and "+5.00" in text and "at 25.00, falls short" in text
        assert not re.search(r"2500|points|\bpx", text)
    for name in ("time_to_accuracy.png", "training.png", "accuracy_vs_speedup.png"):
        axes = FIGURES[name]([record]).axes[-1]
        assert axes.get_ylabel().endswith("perplexity (lower is better)")
        assert 15 < axes.get_ylim()[0] < axes.get_ylim()[1] < 45
    header = render_markdown([make_record(), record], {}).partition("| model")[2].partition("\n")[0]
    assert re.search("accuracy, %.*change, points.*test perplexity.*change in perplexity", header)


def test_compare_respects_a_metrics_direction_size_and_name():
    def found(after):
        changes = compare_runs([perplexity()], [after], 0.05).changes
        return [(c.verdict, c.measure) for c in changes if c.measure != "speed-up to accuracy"]

    assert found(perplexity(22)) == [("worse", "perplexity")]
    assert found(perplexity(18)) == [("better", "perplexity")]
    assert found(perplexity(20.05)) == []
    renamed = replace(perplexity(), accuracy=replace(perplexity(5).accuracy, metric="loss"))
    assert [verdict for verdict, _ in found(renamed)] == ["only in A", "only in B"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"task": "cnn-scratch"}, "cnn-scratch"),
        ({"autocast": True}, "under autocast"),
        ({"compile": True}, "compiled"),
        ({"per_class": 50}, "50 training images a class"),
        ({"validation_per_class": 5}, "5 validation images a class"),
        ({"test_per_class": 5}, "5 test images a class"),
        ({"recipe": Recipe(3, 0.05, (0, 1), weight_decay=0)}, "decay 0"),
        ({"recipe": Recipe(3, 0.05, (0, 1), head_lr=0.5)}, "head lr 0.5"),
        ({"recipe": Recipe(3, 0.05, (0, 1), budgets=(0.5, 1))}, "budgets 0.5 1"),
        ({"recipe": Recipe(3, 0.05, (0, 1), tune=(0.5, 2))}, "tuned over lr × 0.5 1 2"),
    ],
)
def test_a_setting_tells_cells_apart(make_record, make_run, setting, words):
    records = [make_record(), make_record(**setting)]
    assert differences(records)[1] == words
    assert len(load_run(make_run(*records)).drop_duplicates()) == 2
    with pytest.raises(UserError, match="no cell in common"):
        compare_runs(records[:1], records[1:], 0.05)


def test_a_named_task_stands_for_its_settings_unless_they_vary(make_record):
    vit = {"task": "vit-finetune", "model": "dinov2", "size": 112, "per_class": 50}
    records = [make_record(task="cnn-scratch"), make_record(**vit), make_record(**vit, batch=8)]
    assert differences(records) == [
        "cnn-scratch",
        "vit-finetune, batch 64",
        "vit-finetune, batch 8",
    ]
    assert render_markdown(records, {}).count("dinov2, 112 px, 50 training images a class") == 1


def test_a_secret_in_a_users_task_is_not_shown():
    task = dict.fromkeys(("task", "model", "data"), "mine.py:Text:token=LEAK01")
    (record,) = shareable([perplexity(**task)])
    assert "LEAK01" not in repr(record.cell) and record.cell.task == record.cell.data


def test_a_label_stands_for_the_settings_that_it_names_and_breaks_no_line(make_record):
    labels = {"topk": "meProp", "topk:keep=0.1": "Ours", "dense": "Full"}
    records = labelled([make_record(0.1), make_record(0.25)], labels)
    assert [rule_words(record) for record in records] == ["Ours", "meProp, keep=0.25"]
    for name, expected in {
        "training.png": ["Full", "Ours", "meProp, keep=0.25"],
        "against_setting.png": ["Full", "meProp"],
        "speedup_vs_kept.png": ["Full", "meProp"],
    }.items():
        legend = FIGURES[name](records).axes[-1].get_legend()
        assert [text.get_text() for text in legend.findobj(Text) if text.get_text()] == expected


def test_a_label_outlasts_redrawing_and_stays_text(regrad_command, make_run, make_record):
    run = make_run(replace(make_record(measures=[], rule=RuleSpec("int8", {})), check=None))
    assert regrad_command("report --export latex", run, "--label", "int8", "=<b>_&").exit_code == 0
    assert regrad_command("report", run).exit_code == 0
    for name, text in {
        "report.html": "=&lt;b&gt;_&amp;",
        "report.md": r"=\<b\>\_\&",
        "results.tex": r"=\ensuremath{<}b\ensuremath{>}\_\&",
        "summary.csv": ",'=<b>_&,",
    }.items():
        assert text in (run / name).read_text(encoding="utf-8")
    assert load_run(run)[["rule", "label"]].iloc[0].tolist() == ["int8", "=<b>_&"]


def test_a_sum_of_rules_shows_each_part_and_takes_a_label_and_a_sweep(make_record):
    def cell(bits):
        parts = RuleSpec("topk", {"keep": 0.1}), RuleSpec("compress_saved", {"bits": bits})
        return make_record(rule=RuleSpec.sum(parts))

    records = [cell(2), cell(4)]
    assert rule_words(records[0]) == "topk, keep=0.1 + compress_saved, bits=2"
    assert differences(records) == ["bits=2", "bits=4"]
    assert FIGURES["against_setting.png"](records).axes[0].get_xlabel() == "bits"
    named = labelled(records, {"topk:keep=0.1+compress_saved": "Both", "topk": "meProp"})
    assert rule_words(named[1]) == "Both, bits=4"
    assert shareable(records) == records
    assert compare_runs(records, [cell(4.0)], 0.05).cells == 1


def test_a_secret_in_a_sum_is_not_shown_and_hides_no_other_part(make_record):
    rule = RuleSpec.sum([RuleSpec("r.py:R", {"token": "LEAK01"}), RuleSpec("topk", {"k": 3})])
    (record,) = shareable([make_record(rule=rule)])
    assert "LEAK01" not in repr(record.cell) and str(record.cell.rule).endswith("+topk:k=3")
