"""`regrad advise`."""

import re
import shlex

import pytest
from click.testing import CliRunner

import regrad_bench
from regrad_bench.advice import choice
from regrad_bench.cli import main

MODEL = """
import os, signal, torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        if "forward" in vars(self[1]):  # a rule is on it
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def build(num_classes):
    return Net(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, num_classes))
"""


def test_a_candidate_whose_process_is_killed_is_a_row(stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODEL)
    words = f"advise --model mine.py:build --batch 16 --threads 1 --data {stripes}".split()
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    shown = " ".join(result.output.split())
    assert result.exit_code == 0
    assert re.search(r"Int8\(\), [^:]*: The cell's process was ended by SIGKILL", shown)
    assert result.output.count("recommended") == 1
    assert [path.name for path in tmp_path.iterdir() if path.name != "__pycache__"] == ["mine.py"]


def test_the_printed_command_measures_the_recommendation(
    regrad_command, stripes, tmp_path, monkeypatch
):
    monkeypatch.setattr(choice, "LEAST_GAIN", 0)  # so that dense is never the answer
    monkeypatch.setattr(choice, "_speedup", lambda each: each.candidate.name == "Int8()")
    output = regrad_command("advise --model mlp --batch 16 --data", stripes).output
    (row,) = (line.split() for line in output.splitlines() if line.endswith("recommended"))

    _, *words = shlex.split(output.splitlines()[-1])
    regrad_command("", *words, "--measure", "memory,gradient_error", "--out", tmp_path / "run")
    (measured,) = regrad_bench.load_run(tmp_path / "run").itertuples()
    assert (row[0], measured.rule) == ("Int8()", "int8")
    assert float(row[2]) == pytest.approx(measured.peak_bytes / 1e6, rel=0.01)
    assert float(row[3]) == pytest.approx(measured.gradient_error, abs=0.001)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("advise", "Name a --model or a --task"),
        ("advise --model resnet81", "resnet18"),
        ("advise --model mlp --memory 0", "--memory"),
        ("advise --model mlp --memory nan", "--memory"),
    ],
)
def test_a_mistake_is_named(regrad_command, line, message):
    result = regrad_command(line)
    assert (result.exit_code, message in result.output) == (2, True)
