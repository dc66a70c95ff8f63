"""The folder that `regrad bench released_run.toml` wrote at e24599b, but for its `report.html`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from made_up_records import within
from regrad_bench import load_run
from regrad_bench.execution.identity import digests
from regrad_bench.records import encode_record, read_records

RELEASED = Path(__file__).with_name("released_run")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "run")


def test_every_field_is_read():
    lines = (RELEASED / "records.jsonl").read_bytes().splitlines()
    records = read_records(RELEASED)
    assert [record.status for record in records] == ["ok", "ok", "unsupported"]
    for line, record in zip(lines, records, strict=True):
        assert within(json.loads(line), json.loads(encode_record(record)))
    stored = pd.read_csv(RELEASED / "summary.csv")["step_speedup"]
    assert [*load_run(RELEASED)["step_speedup"]] == pytest.approx([*stored], 1e-5, nan_ok=True)


def test_its_report_is_drawn_again_with_the_same_figures(regrad_command, run):
    assert regrad_command("report", run).exit_code == 0
    names = {path.name for path in RELEASED.iterdir()}
    assert {path.name for path in run.iterdir()} == names | {"report.html"}
    old, new = (pd.read_csv(folder / "summary.csv") for folder in (RELEASED, run))
    pd.testing.assert_frame_equal(new[old.columns], old)
    old, new = (
        [line for line in (folder / "report.md").read_text("utf-8").split("\n") if "|" in line]
        for folder in (RELEASED, run)
    )
    assert new == old != []


def test_it_is_compared(regrad_command, run):
    assert regrad_command("compare", RELEASED, run).exit_code == 0
    first, *others = (run / "records.jsonl").read_text("utf-8").splitlines()
    (record := json.loads(first))["memory"]["rule"]["peak_bytes"] *= 2
    (run / "records.jsonl").write_text("\n".join([json.dumps(record), *others]), "utf-8")
    result = regrad_command("compare", RELEASED, run)
    assert result.exit_code == 1 and "peak memory" in result.output


def test_it_resumes_under_its_own_version_alone(regrad_command, run, monkeypatch):
    def dry_run():
        return regrad_command("bench --dry-run --out", run, RELEASED.with_suffix(".toml")).output

    assert "regrad was 0.1.0" in (output := dry_run()) and "0 cells done, 3 to run" in output
    monkeypatch.setattr(digests, "regrad_version", lambda: "0.1.0")
    assert "3 cells done, 0 to run" in dry_run()
