"""A cell that takes long shows its progress, and an interruption costs it one training."""

import re
from unittest.mock import Mock

import pytest

from regrad_bench.core import progress
from regrad_bench.measure import accuracy
from regrad_bench.records import read_records

CELL = "bench --model mlp:width=8 --method hooks --batch 16 --epochs 1 --measure accuracy"


@pytest.fixture
def bench(regrad_command, stripes, monkeypatch):
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    return lambda out, *more: regrad_command(CELL, "--data", stripes, "--out", out, *more)


def test_progress_goes_to_the_runs_log_and_to_a_redirected_output(bench, tmp_path, monkeypatch):
    assert "step" not in bench(tmp_path / "quick", "--seeds", 1).stderr
    assert not (tmp_path / "quick" / "progress.log").exists()
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    shown = bench(tmp_path / "long", "--seeds", 1).stderr
    logged = (tmp_path / "long" / "progress.log").read_text()
    assert re.search(r"mlp:width=8: training topk:keep=0.05, seed 0: step 9 of 9, loss \d", logged)
    assert logged in shown


@pytest.mark.parametrize(("more", "again"), [((), 12 - 7), (("--threads", 2), 12)])
def test_finished_trainings_outlast_an_interruption(bench, tmp_path, monkeypatch, more, again):
    flags, train = ("--seeds", 2, "--budgets", "0.5", "--tune", "0.5,2"), accuracy.train

    def interrupted(*args):
        if counted.call_count > 7:
            raise KeyboardInterrupt
        return train(*args)

    monkeypatch.setattr(accuracy, "train", counted := Mock(side_effect=interrupted))
    assert bench(tmp_path, *flags, "--threads", 1).exit_code == 130
    monkeypatch.setattr(accuracy, "train", counted := Mock(wraps=train))
    assert bench(tmp_path, *flags, *(more or ("--threads", 1))).exit_code == 0
    assert counted.call_count == again
    assert len(read_records(tmp_path)[0].accuracy.rule.other_budgets) == 2
    assert not (tmp_path / ".trainings").exists()


@pytest.mark.parametrize("text", ["0.5,x", "0", "nan", "1e9", ""])
def test_a_bad_budget_is_named(bench, tmp_path, text):
    result = bench(tmp_path / "run", "--budgets", text)
    assert result.exit_code == 2 and "budgets" in result.output


def test_a_command_that_trains_nothing_leaves_the_finished_trainings(bench, tmp_path, monkeypatch):
    train = accuracy.train

    def dense_only(workload, attach, variant):
        if attach:
            raise KeyboardInterrupt
        return train(workload, attach, variant)

    monkeypatch.setattr(accuracy, "train", dense_only)
    assert bench(tmp_path, "--seeds", 1).exit_code == 130
    assert bench(tmp_path, "--seeds", 1, "--measure", "memory").exit_code == 0
    monkeypatch.setattr(accuracy, "train", counted := Mock(wraps=train))
    assert bench(tmp_path, "--seeds", 1).exit_code == 0
    assert counted.call_count == 1


def test_a_curves_step_costs_keep_their_threads(bench, tmp_path):
    flags = "--seeds", 1, "--budgets", 0.5
    assert bench(tmp_path, *flags, "--threads", 1).exit_code == 0
    more = bench(tmp_path, *flags, "--threads", 2, "--measure", "memory,accuracy")
    assert more.exit_code == 2 and "was timed with --threads 1" in more.output
