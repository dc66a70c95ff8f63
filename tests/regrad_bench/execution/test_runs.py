"""Long runs, through the command line."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from filelock import FileLock

from regrad import Unsupported
from regrad_bench.execution import calls
from regrad_bench.measure import accuracy, stages
from regrad_bench.records import RECORDS_FILE, read_records
from regrad_bench.treatments import rule as rule_treatment
from sweeps import sweep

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
    assert train.call_count == 1  # not the baseline


def test_a_missing_measure_is_added_and_none_is_lost(regrad, monkeypatch):
    regrad("check --out run")
    regrad("bench --measure accuracy --out run")
    before = RECORDS.read_bytes()
    with monkeypatch.context() as patches:
        patches.setattr(stages, "measure_memory", Mock(side_effect=MemoryError))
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
    monkeypatch.setattr("regrad_bench.execution.environment._cpu_name", lambda: "an abacus")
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
    monkeypatch.setattr("regrad_bench.execution.estimate._seconds_of", lambda _: 30.0)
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

    monkeypatch.setattr("regrad_bench.execution.worker.Worker.call", call)
    monkeypatch.setattr(calls, "report_progress", progress := Mock())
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
        return [replace(record, environment=None) for record in read_records(tmp_path / name)]

    assert [record.status for record in outcome("alone")] == ["ok"] * 4
    assert outcome("killed") == outcome("alone")
    final = (tmp_path / "killed" / RECORDS_FILE).read_bytes()
    after_kills = [path.read_bytes() for path in tmp_path.glob("after_kill_*")]
    assert any(0 < seen.count(b"\n") < 4 for seen in after_kills)
    assert all(final.startswith(seen.rpartition(b"\n")[0]) for seen in after_kills)


def test_a_cell_that_has_become_unsupported_keeps_its_training(regrad, monkeypatch):
    regrad("bench --measure accuracy --out run")
    before = read_records(RUN)
    with monkeypatch.context() as patches:
        patches.setattr(rule_treatment, "with_check", Mock(side_effect=Unsupported("no compiler")))
        for _ in range(2):
            assert "no compiler" in regrad("bench --measure memory --out run").output
            assert read_records(RUN)[:2] == before
    monkeypatch.setattr(accuracy, "train", None)
    regrad("bench --measure memory --out run")
    assert [(r.accuracy, bool(r.memory)) for r in read_records(RUN)] == [
        (r.accuracy, True) for r in before
    ]


@pytest.mark.parametrize("locked", sweep([RECORDS, RUN], quick=[RUN]))
def test_a_run_that_cannot_be_written_is_refused_before_any_cell(stripes, tmp_path, locked):
    (tmp_path / RUN).mkdir()
    for name in (RECORDS_FILE, ".lock"):
        (tmp_path / RUN / name).touch()
    (tmp_path / locked).chmod(0o555)
    as_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]
    if as_user and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    command = [sys.executable, "-c", "from regrad_bench.cli import main; main()"]
    flags = ["check", "--model=mlp", f"--data={stripes}", "--out=run"]
    done = subprocess.run(
        [*as_user, *command, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, "Permission denied" in done.stderr) == (2, "", True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_are_recorded_as_escapes(regrad_command, stripes, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    data, model, run = tmp_path / name, tmp_path / f"{name}.py", tmp_path / f"{name} run"
    shutil.copytree(stripes, data)
    model.write_text(
        "from torch.nn import *\nbuild = lambda: Sequential(Flatten(), Linear(64, 8), Linear(8, 4))"
    )
    for done in (0, 1):
        flags = ["--data", data, "--model", f"{model}:build", "--out", run]
        result = regrad_command("check --method hooks", *flags)
        assert (result.exit_code, result.output.count("1 cells done")) == (0, done)
    (record,) = read_records(run)
    assert (record.cell.data, record.cell.model) == (r"caf\xe9", r"caf\xe9.py:build")


def test_no_file_of_a_run_holds_a_credential_or_a_users_name(
    regrad_command, stripes, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "LEAK1"))
    monkeypatch.setenv("SERVICE_TOKEN", "LEAK2-of-the-shell")
    shutil.copytree(stripes, home)
    (model := home / "mine.py").write_text(
        "import os\n"
        "def build(token, url):\n"
        "    raise OSError(f'{token} {url} {os.getenv(\"SERVICE_TOKEN\")} {__file__} refused')\n"
    )
    settings = "token=LEAK3x,url=https://me:LEAK4@example.invalid/w?sig=LEAK5"
    run = tmp_path / "run"
    regrad_command("check --model", f"{model}:build:{settings}", "--data", home, "--out", run)

    assert not [path.name for path in run.iterdir() if b"LEAK" in path.read_bytes()]
    (record,) = read_records(run)
    assert record.reason.endswith("*** mine.py refused (mine.py, line 3)")
    assert b"Traceback" not in (run / RECORDS_FILE).read_bytes()
    assert 'File "~/mine.py", line 3, in build' in (run / "errors.log").read_text()
