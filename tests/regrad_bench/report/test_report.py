import csv
from dataclasses import replace

import pytest
from PIL import Image

from regrad_bench.records import Recipe, append_record
from regrad_bench.report import write_report
from regrad_bench.report.markdown import render_markdown
from regrad_bench.report.summary import write_summary


def summary_rows(records, folder):
    write_summary(records, folder / "summary.csv")
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_figures_with_data_are_written_and_linked_and_stale_ones_removed(tmp_path, make_record):
    append_record(tmp_path, make_record(measures=["memory"], data=r"$\frac{$"))
    for name in ("speedup.png", "mine.png"):
        (tmp_path / name).touch()
    write_report(tmp_path)
    drawn = {"memory.png", "memory_over_step.png", "cosine.png"}
    assert {p.name for p in tmp_path.glob("*.png")} == {*drawn, "mine.png"}
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "![Peak memory](memory.png)" in report
    assert "speedup.png" not in report
    with Image.open(tmp_path / "memory.png") as image:
        assert image.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_a_run_with_no_passing_cell_has_a_report_and_no_figures(tmp_path, make_record):
    (tmp_path / "records.jsonl").touch()
    write_report(tmp_path)
    assert "no records" in (tmp_path / "report.md").read_text(encoding="utf-8")
    append_record(tmp_path, make_record(status="wrong", reason="conv1 is off by 0.3"))
    write_report(tmp_path)
    assert "conv1 is off by 0.3" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert not list(tmp_path.glob("*.png"))


def test_the_summary_has_intervals_dense_baselines_and_blanks(tmp_path, make_record):
    ok, failed = summary_rows([make_record(), make_record(status="error", reason="OOM")], tmp_path)
    expected = {
        "model": "resnet18",
        "rule": "topk:keep=0.25",
        "method": "auto",
        "device": "cpu",
        "status": "ok",
        "reason": "",
        "max_error": "2e-07",
        "backward_speedup": "2",
        "backward_speedup_low": "1.8",
        "backward_speedup_high": "2.4",
        "step_speedup": "1.5",
        "peak_bytes": "150000001",
        "dense_peak_bytes": "200000001",
        "accuracy": "0.825",
        "dense_accuracy": "0.9",
    }
    assert {column: ok[column] for column in expected} == expected
    assert (failed["reason"], failed["step_speedup"], failed["peak_bytes"]) == ("OOM", "", "")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", " =1", '=a,"b"\nc'])
def test_the_summary_holds_no_formulas(tmp_path, make_record, text):
    (row,) = summary_rows([make_record(data=text, status="error", reason=text)], tmp_path)
    assert row["data"] == row["reason"] == "'" + text


def test_the_report_puts_accuracy_beside_speed_and_says_what_ran(make_record):
    timed = make_record(batch=8, measures=["speed"], recipe=Recipe(9, 0.05, (0, 1)))
    report = render_markdown([make_record(), timed], {})
    rows = [line for line in report.splitlines() if line.startswith("| resnet18")]
    trained, untrained = ([text.strip() for text in row.split("|")[4:10]] for row in rows)
    speedups = ["2.00× (1.80–2.40)", "1.50× (1.40–1.60)"]
    assert trained == ["batch 64, 3 epochs", *speedups, "82.5 ± 1.0", "90.0 ± 1.0", "-7.5"]
    assert untrained == ["batch 8", *speedups, "–", "–", "–"]
    for fact in ("Example CPU", "torch 2.9.0", "abc1234, with uncommitted", "regrad bench --model"):
        assert fact in report


def test_a_diverged_training_is_pointed_out(make_record):
    record = make_record()
    first, second = record.accuracy.rule.trainings
    scores = replace(record.accuracy.rule, trainings=(first, replace(second, diverged=True)))
    record = replace(record, accuracy=replace(record.accuracy, rule=scores))
    assert "(1 of 2 diverged)" in render_markdown([record], {})


def test_a_users_text_is_not_markdown(make_record):
    record = make_record(status="error", reason="a|b\n<i>*c* _d_ [e](f) small_cnn")
    assert r"a\|b \<i\>\*c\* \_d\_ \[e\](f) small_cnn" in render_markdown([record], {})
