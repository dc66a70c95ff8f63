"""Long runs, through the command line."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from filelock import FileLock

from regrad_bench import cell, tasks
from regrad_bench.measure import accuracy
from regrad_bench.records import RECORDS_FILE, read_records

RUN = Path("run")
RECORDS = RUN / RECORDS_FILE


@pytest.fixture
def regrad(regrad_command, stripes, tmp_path, monkeypatch):
    """Two tiny cells."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    grid = "--model mlp --rule topk:k=1 --rule topk:k=2 --method hooks --epochs 1 --seeds 1"
    return lambda line: regrad_command(f"{line} {grid} --data", stripes)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_run_without_out_says_how_to_resume_and_resumes(regrad, monkeypatch):
    said = regrad("bench --measure accuracy").output.split()
    path = Path(said[said.index("--out") + 1], RECORDS_FILE)
    alone, (first, second) = read_records(path.parent), path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + second[:100])
    monkeypatch.setattr(accuracy, "train", train := Mock(wraps=accuracy.train))

    result = regrad(f"bench --measure accuracy --out {path.parent}")

    assert (result.exit_code, "1 cells done, 1 to run" in result.output) == (0, True)
    assert path.read_bytes().startswith(first)
    assert [r.accuracy for r in read_records(path.parent)] == [r.accuracy for r in alone]
    assert train.call_count == 1  # not the twin


def test_a_missing_measure_is_added_and_none_is_lost(regrad, monkeypatch):
    regrad("check --out run")
    regrad("bench --measure accuracy --out run")
    before = RECORDS.read_bytes()
    with monkeypatch.context() as patches:
        patches.setattr(cell, "measure_memory", Mock(side_effect=MemoryError))
        assert regrad("bench --measure memory --out run").exit_code == 1
    assert RECORDS.read_bytes().startswith(before)

    monkeypatch.setattr(accuracy, "train", None)
    assert regrad("bench --measure memory --out run").exit_code == 0
    assert [bool(r.memory and r.accuracy) for r in read_records(RUN)] == [True, True]
    before = RECORDS.read_bytes()
    assert regrad("check --out run").exit_code == 0
    assert RECORDS.read_bytes() == before


@pytest.mark.parametrize(("status", "exit_code"), [("wrong", 1), ("unsupported", 0)])
def test_a_verdict_is_final_and_still_sets_the_exit_code(regrad, status, exit_code):
    regrad("check --out run")
    RECORDS.write_text(before := RECORDS.read_text().replace('"ok"', f'"{status}"'))
    assert regrad("bench --out run").exit_code == exit_code
    assert RECORDS.read_text() == before


def test_a_refusal_changes_nothing(regrad):
    regrad("bench --measure speed --threads 1 --out run")
    RECORDS.write_bytes(RECORDS.read_bytes()[:-9])
    (RUN / ".lock").unlink(missing_ok=True)
    before = contents()
    for flags, message in {
        "--batch 8": "other settings",
        "--threads 3": "timed with --threads 1",
        "--threads 1 --layout channels_last": "--layout",
    }.items():
        result = regrad(f"bench --measure speed --out run {flags}")
        assert (result.exit_code, message in result.output, contents()) == (2, True, before)
    with FileLock(RUN / ".lock"):
        before = contents()
        assert "Another run" in regrad("bench --measure speed --threads 1 --out run").output
        assert contents() == before


def test_other_hardware_gets_a_warning_and_its_own_record(regrad, monkeypatch):
    regrad("check --out run")
    RECORDS.write_bytes(RECORDS.read_bytes()[:-9])
    monkeypatch.setattr("regrad_bench.environment._cpu_name", lambda: "an abacus")
    assert "(now an abacus)" in regrad("check --out run").stderr
    assert [r.environment.cpu == "an abacus" for r in read_records(RUN)] == [False, True]


def test_a_full_disk_loses_no_finished_cell(regrad, monkeypatch):
    def fill_up(descriptor):
        if (data := RECORDS.read_bytes()).count(b"\n") == 2:
            os.ftruncate(descriptor, len(data) - 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fill_up)
        result = regrad("check --out run")
    assert (result.exit_code, "No space left" in result.output) == (2, True)
    assert "1 cells done, 1 to run" in regrad("check --out run").output
    assert len(read_records(RUN)) == 2


def test_a_dry_run_lists_the_cells_and_writes_nothing(regrad, monkeypatch):
    monkeypatch.setattr("regrad_bench.estimate._seconds_of", lambda _: 30.0)
    line = "bench --measure accuracy --out run"
    # Three trainings of two steps.
    assert "0 cells done, 2 to run in about 03:00" in regrad(f"{line} --dry-run").output
    assert not RUN.exists()
    regrad(line)
    RECORDS.write_bytes(RECORDS.read_bytes()[:-9])
    before = contents()
    _, _, done, left, _, total = regrad(f"{line} --dry-run").output.splitlines()
    assert " ".join(done.split()) == "done mlp stripes 64 topk:k=1 hooks accuracy"
    assert left.startswith("to run") and "topk:k=2" in left
    assert "1 cells done, 1 to run in about 01:00" in total
    assert contents() == before


@pytest.mark.parametrize(
    ("flag", "limit"), [("", (3600, True)), ("--timeout 5", (5, False)), ("--timeout 0", None)]
)
def test_the_timeout_reaches_the_worker(regrad, monkeypatch, flag, limit):
    limits = set()

    def call(worker, function, *args):
        limits.add(worker.limit and (worker.limit.seconds, worker.limit.renewed_by_progress))
        return function(*args)

    monkeypatch.setattr("regrad_bench.worker.Worker.call", call)
    monkeypatch.setattr(tasks, "report_progress", progress := Mock())
    regrad(f"bench --measure accuracy {flag}")
    assert (limits, progress.call_count) == ({limit}, 3 * 2)


def test_a_run_killed_at_random_moments_ends_like_one_left_alone(stripes, tmp_path):
    killer = Path(__file__).with_name("killer.py")
    rules = ["topk:keep=0.1", "topk:keep=0.5", "sample:keep=0.3", "pruned_weights:ratio=0.5,p=0.5"]
    flags = "--model mlp --method hooks --batch 16 --epochs 1 --seeds 1 --measure accuracy"
    command = ["bench", *flags.split(), f"--data={stripes}", *(f"--rule={each}" for each in rules)]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # neither can fork
    subprocess.run([sys.executable, killer, *command], cwd=tmp_path, env=no_gpu, check=True)

    def outcome(name):
        lines = (tmp_path / name / RECORDS_FILE).read_text().splitlines()
        return [json.loads(line) | {"environment": None} for line in lines]

    assert [record["status"] for record in outcome("alone")] == ["ok"] * 4
    assert outcome("killed") == outcome("alone")
    final = (tmp_path / "killed" / RECORDS_FILE).read_bytes()
    after_kills = [path.read_bytes() for path in tmp_path.glob("after_kill_*")]
    assert any(0 < seen.count(b"\n") < 4 for seen in after_kills)
    assert all(final.startswith(seen.rpartition(b"\n")[0]) for seen in after_kills)
