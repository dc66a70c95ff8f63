import json
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import regrad
from planted import FAULTS
from regrad_bench.measure import stages
from regrad_bench.records import RECORDS_FILE, read_records


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())


def test_help_imports_no_heavy_library():
    code = "import sys, regrad_bench.cli as c; c.main(['--help'], standalone_mode=False)\n"
    code += "print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "bench" in words
    assert not {"torch", "pandas", "numpy", "matplotlib"} & set(words)


def test_list_names_everything(regrad_command):
    words = regrad_command("list").output.replace(",", " ").split()
    assert {"topk", "fused_cpu", "resnet18", "fashion-mini", "quick"} <= set(words)


def test_bench_writes_a_run_that_report_can_redraw(regrad_command, stripes, tmp_path):
    result = regrad_command(
        "bench --model mlp --rule topk:keep=0.25 --method hooks --method fused_cuda --batch 16 "
        "--measure speed,memory,accuracy --epochs 2 --seeds 2 --threads 1 --data",
        stripes,
        "--out",
        run := tmp_path / "run",
    )
    assert result.exit_code == 0
    assert "1 ok, 1 unsupported" in result.output
    record, _ = read_records(run)
    *lines, last = result.output.splitlines()
    row = next(line.split() for line in lines if line.startswith("topk") and "%" in line)
    assert f"{record.speed.step.median:.2f}×" in row
    assert last == f"Report: {run / 'report.html'}"
    assert list(record.methods) == ["fc1", "fc2"]
    assert record.speed.step.low <= record.speed.step.median <= record.speed.step.high
    assert record.memory.dense.peak_bytes > record.memory.dense.saved_bytes > 0
    assert [training.seed for training in record.accuracy.rule.trainings] == [0, 1]
    assert record.environment.threads == torch.get_num_threads() == 1
    assert record.environment.versions["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert "--data stripes" in record.environment.command
    assert str(tmp_path.parent) not in (run / RECORDS_FILE).read_text()

    summary = (run / "summary.csv").read_text()
    (run / "summary.csv").unlink()
    assert regrad_command("report", run).exit_code == 0
    assert (run / "summary.csv").read_text() == summary


def test_check_prints_a_table_and_writes_nothing(regrad_command, stripes, tmp_path):
    result = regrad_command("check --model mlp --method hooks --data", stripes)
    assert result.exit_code == 0
    *settings, max_error = result.output.splitlines()[-1].split()
    assert settings == ["mlp", "64", "topk:keep=0.05", "hooks", "ok", "2"]
    assert float(max_error) < 1e-5
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["bench", "check"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_method_is_wrong_and_never_measured(
    regrad_command, no_report, stripes, tmp_path, monkeypatch, command, fault
):
    monkeypatch.setitem(regrad.methods.METHODS, fault, FAULTS[fault])
    measure = Mock()
    for name in ("measure_speed", "measure_memory", "measure_accuracy"):
        monkeypatch.setattr(stages, name, measure)
    monkeypatch.setattr("regrad_bench.tasks.classification.build_model", biased_cnn)

    result = regrad_command(
        f"{command} --model small_cnn --batch 4 --measure speed,memory,accuracy --out run",
        *("--data", stripes, "--method", fault),
    )

    assert result.exit_code == 1
    measure.assert_not_called()
    record = json.loads((tmp_path / "run" / RECORDS_FILE).read_text(), parse_constant=pytest.fail)
    assert (record["status"], record["speed"]) == ("wrong", None)
    assert record["reason"]


def biased_cnn(_name, *, num_classes, channels, size):
    """Has what each fault needs to show: biases, and a filter whose input wants a gradient."""
    nn = torch.nn
    convolutions = nn.Conv2d(channels, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(4 * size * size, num_classes))


def test_a_cell_that_fails_fails_the_command(regrad_command, stripes):
    assert regrad_command("check --model mlp --batch 1000 --data", stripes).exit_code == 1


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("bench --model resnet81", "resnet18"),
        ("bench --model mlp --rule top_k:keep=0.1", "'topk'"),
        ("bench --model mlp --rule topk:kep=0.1", "'keep'"),
        ("bench --model mlp --rule topk:keep=0.1,scope=chanel", "channel"),
        ("bench --model mlp --method fused-cpu", "fused_cpu"),
        ("bench --model small_cnn --layers conv1 --layers cnov2", "conv2"),
        ("bench --model mlp --measure speed,memroy", "memory"),
        ("bench --model mlp --dtype flaot32", "float32"),
        ("bench --model mlp --device gpu", "cpu"),
        ("bench --model mlp --data fashion-mimi", "fashion-mini"),
        ("bench --model mlp --data no/such/folder", "no folder"),
        ("bench qiuck", "quick"),
        ("bench --model mlp --slurm =3", "time=60"),
        ("bench --model mlp --slurm nodes=3", "cannot set nodes"),
        ("bench --model mlp --slurm cpus_per_task=all", "number of cores"),
        ("bench .", "cannot be read"),
        ("check --model mpl", "mlp"),
        ("report nowhere", "not a run"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(regrad_command, tmp_path, line, hint):
    result = regrad_command(line)
    assert result.exit_code == 2
    (message,) = result.output.splitlines()
    assert hint in message
    assert not any(tmp_path.iterdir())


def test_out_never_overwrites(regrad_command, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    result = regrad_command("bench --model mlp --out .")
    assert (result.exit_code, "not empty" in result.output) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_ctrl_c_keeps_the_finished_records(stripes, tmp_path):
    (tmp_path / "grid.toml").write_text(
        "model = 'mlp'\nmethod = 'hooks'\nmeasure = 'accuracy'\nepochs = [1, 10000]"
    )
    command = [sys.executable, "-uc", "from regrad_bench.cli import main; main()"]
    with subprocess.Popen(
        [*command, "bench", "grid.toml", "--data", stripes, "--out", "run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("[1/2]"))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        rest = process.stdout.read()  # ends only when the child is gone too
    assert (process.returncode, rest.strip()) == (130, "Interrupted.")
    assert [record.status for record in read_records(tmp_path / "run")] == ["ok"]
