import json
from unittest.mock import Mock

import pytest

from regrad_bench.errors import UserError
from regrad_bench.records import RuleSpec, read_records
from regrad_bench.report.rule_labels import label_of, read_labels, with_labels

TOP_K = RuleSpec("topk", {"keep": 0.1, "scope": "map"})
OWN = RuleSpec("mine.py:Rule", {"fast": True, "size": 1000.0})


@pytest.mark.parametrize(
    ("rule", "typed"),
    [
        (TOP_K, "topk"),
        (TOP_K, "topk:scope=map, keep=0.10"),
        (OWN, "some/folder/mine.py:Rule:fast=true,size=1e+3"),
    ],
)
def test_a_rule_is_found_however_it_is_spelled_and_no_folder_is_kept(rule, typed):
    labels = with_labels({}, [(typed, "Ours")], [TOP_K, OWN])
    assert [each for each in (TOP_K, OWN) if label_of(each, labels)] == [rule]
    assert "folder" not in str(labels)


def test_the_closest_label_wins_a_new_one_replaces_it_and_an_empty_one_removes_it():
    labels = with_labels({}, [("topk:keep=0.1", "Ours"), ("topk", "meProp")], [TOP_K])
    assert label_of(TOP_K, labels) == ("Ours", {(0, "keep")})
    labels = with_labels(labels, [("topk:keep=.1", "Mine")], [TOP_K])
    assert label_of(TOP_K, labels)[0] == "Mine"
    assert with_labels(labels, [("topk:keep=0.1", "")], [TOP_K]) == {"topk": "meProp"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([("topk:keep=0.2", "A")], "Did you mean 'topk:keep=0.1,scope=map'"),
        ([("topk", "A"), ("dense", "A")], "cannot both have the label 'A'"),
        ([("topk", "A" * 201)], "at most 200"),
        ([("topk", "\udcff")], "not UTF-8"),
    ],
)
def test_a_bad_label_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        with_labels({}, given, [TOP_K])


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps({"topk": 1}))
    with pytest.raises(UserError, match=r"labels\.json, which maps rules to labels"):
        read_labels(tmp_path)


def test_bench_keeps_a_label_beside_the_run_and_another_one_redoes_no_cell(
    regrad_command, tmp_path, monkeypatch
):
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    command = "bench --model mlp:width=8 --method hooks --measure memory --out"
    run = tmp_path / "run"
    assert regrad_command(command, run, "--label", "sample", "Ours").exit_code == 2
    assert not run.exists()
    assert regrad_command(command, run, "--label", "topk", "Ours").exit_code == 0
    assert "1 cells done, 0 to run" in regrad_command(command, run, "--label", "dense", "B").output
    assert read_labels(run) == {"topk": "Ours", "dense": "B"}
    assert "Ours" not in repr(read_records(run))


def test_two_files_of_one_name_keep_their_own_labels():
    old, new = (RuleSpec(f"{folder}/mine.py:Rule", {}) for folder in ("v1", "v2"))
    labels = with_labels({}, [("/home/me/v1/mine.py:Rule", "Old")], [old, new])
    assert (labels, label_of(new, labels)) == ({"v1/mine.py:Rule": "Old"}, None)
    labels = with_labels(labels, [("./v2/mine.py:Rule", "New")], [old, new])
    assert [label_of(each, labels)[0] for each in (old, new)] == ["Old", "New"]
