"""A user's task under the check, the measures, resuming and workers."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from regrad_bench.execution.cell import run_cell
from regrad_bench.execution.identity.changes import differences
from regrad_bench.measure import accuracy
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import read_records
from regrad_bench.tasks.user import datasets

FROM_FILES = """
    def __init__(self): self.weight = float(open("weight.txt").read())
    def data(self):
        examples = [{"x": x, "y": x.sum()} for x in torch.load("x.pt")]
        return examples[:32], examples[32:40], examples[40:]
"""


@pytest.fixture
def project(tmp_path, monkeypatch, write_task):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    write_task(FROM_FILES)
    Path("weight.txt").write_text("1")
    torch.save(torch.linspace(-1, 1, 200).view(50, 4), "x.pt")


def test_subclassing_a_task_loads_no_torch():
    code = "import sys, regrad_bench; regrad_bench.Task(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flags_win_over_the_tasks_defaults_and_no_path_is_recorded(task_job):
    body = """
        defaults = {"batch": 4, "lr": 1, "optimizer": "adam", "layers": ["2"]}
        def __init__(self, width=1): pass
    """
    cell = task_job(body, ":width=2", batch=2).cell
    assert (cell.batch, cell.recipe.lr, cell.recipe.optimizer) == (2, 1.0, "adam")
    assert cell.layers == ("2",)
    assert cell.task == cell.model == cell.data == "mine.py:Mine:width=2"


@pytest.mark.parametrize("form", ["", "[:, None]", ".squeeze()", ".numpy()", ".tolist()"])
def test_the_score_is_the_metrics_mean_over_the_test_split(task_job, environment, form):
    body = f"def metric(self, model, batch): return batch['y']{form}"
    job = task_job(body, rule="dense", measure="accuracy")
    wanted = [example["y"].item() for example in job.workload().data.test.dataset]
    record = run_cell(job, None, Trainings(), environment)
    assert record.accuracy.dense.mean == pytest.approx(sum(wanted) / len(wanted))


def test_every_measure_and_a_rule_that_keeps_all_scores_what_dense_does(task_job, environment):
    body = """
        def collate(self, examples):
            batch = super().collate(examples)
            return batch | {"x": batch["x"] + torch.randn_like(batch["x"]) * random.random() / 9}
    """
    job = task_job(body, rule="sample:keep=1", measure=["speed", "memory", "accuracy"])
    record = run_cell(job, None, Trainings(), environment)
    assert (record.status, list(record.methods)) == ("ok", ["0"])
    assert record.speed.step.median > 0 and record.memory.dense.peak_bytes > 0
    assert record.accuracy.rule.mean == pytest.approx(record.accuracy.dense.mean, rel=1e-4)


def test_curves_with_paired_steps_under_the_metrics_name(task_job, environment):
    body = """
        def loss(self, model, batch):
            return (model(batch.pop("x").mul_(2) / 2)[:, 0] - batch["y"]).square().mean()
    """
    flags = {"measure": "accuracy", "budgets": [0.5], "optimizer": "adamw", "head_lr": 0.01}
    record = run_cell(task_job(body, rule="topk:keep=1", **flags), None, Trainings(), environment)
    scores = record.accuracy
    assert (scores.metric, scores.higher_is_better, scores.test_size) == ("error", False, 9)
    assert scores.rule.trainings[0].paired
    assert scores.rule.mean == pytest.approx(scores.dense.mean, rel=1e-4)


@pytest.mark.parametrize("rule", ["topk:keep=0.5", "compress_saved", "dense:checkpoint=true"])
@pytest.mark.parametrize(
    "body",
    [
        """
        def model(self): return nn.ModuleDict({"parts": super().model()})  # it has no forward
        def loss(self, model, batch): return super().loss(model.parts, batch) * random.random()
        """,
        "def model(self): return nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(1))",
        """
        def model(self):
            return nn.Sequential(nn.Conv3d(1, 2, 1), nn.Flatten(1, 2), nn.Conv2d(2, 1, 1))
        def loss(self, model, batch): return model(batch["x"].view(-1, 1, 1, 2, 2)).square().mean()
        """,
    ],
    ids=["parts", "lazy", "3d"],
)
def test_unusual_models_are_checked_and_measured(task_job, environment, body, rule):
    indent = "        " * body.startswith("\n")
    body += f"\n{indent}metric = regrad_bench.Task.metric"
    job = task_job(body, rule=rule, method="auto", measure="memory")
    record = run_cell(job, None, Trainings(), environment)
    assert (record.status, record.reason) == ("ok", "")


@pytest.mark.parametrize(
    ("flatten", "layout"), [("reshape", "channels_last"), ("view", "contiguous")]
)
def test_the_layout_is_one_in_which_the_metric_runs(task_job, flatten, layout):
    workload = task_job(f"""
        def model(self): return nn.Conv2d(2, 2, 1)
        def data(self): return [torch.randn(8, 2, 3, 3)] * 3
        def loss(self, model, batch): return model(batch).mean()
        def metric(self, model, batch): return model(batch).{flatten}(len(batch), -1).mean(1)
    """).workload()
    assert workload.usual_layout() == layout


def change_one_value():
    x = torch.load("x.pt")
    x[45, 2] += 1
    torch.save(x, "x.pt")


@pytest.mark.parametrize(
    ("what", "edit"),
    [
        ("task's mine.py", lambda: Path("mine.py").write_text(Path("mine.py").read_text() + "#")),
        ("task's weights or configuration", lambda: Path("weight.txt").write_text("2")),
        ("data's test split", change_one_value),
    ],
)
def test_resuming_notices_a_change(project, regrad_command, what, edit):
    line = "check --task mine.py:Mine --method hooks --out run"
    regrad_command(line)
    assert "1 cells done, 0 to run" in regrad_command(line).output
    (before,) = read_records("run")
    edit()
    assert f"the {what} changed" in regrad_command(line).output
    (after,) = read_records("run")
    assert differences(before.digests, after.digests) == [f"the {what} changed"]


def test_of_a_large_split_the_digest_reads_evenly_spaced_examples(task_job, monkeypatch):
    monkeypatch.setattr(datasets, "MOST_DIGESTED", 3)
    train = task_job().workload().data.train
    noticed = []
    for index in range(len(train)):
        before = train.digest()
        train.dataset[index]["y"] += 1
        noticed += [index] * (train.digest() != before)
    assert noticed == [0, 16, 31]


def test_a_dry_run_and_reuse(project, regrad_command, monkeypatch):
    monkeypatch.setattr("regrad_bench.execution.estimate._SAMPLE_SECONDS", 0)
    line = "bench --task mine.py:Mine --method hooks --measure accuracy"
    dry = regrad_command(f"{line} --dry-run")
    assert dry.exit_code == 0 and "mine.py:Mine" in dry.output
    regrad_command(f"{line} --out first")
    monkeypatch.setattr(accuracy, "train", Mock(side_effect=ValueError("trained again")))
    regrad_command(f"{line} --reuse first --out second")
    assert read_records("second")[0].accuracy == read_records("first")[0].accuracy
    change_one_value()
    regrad_command(f"{line} --reuse first --out third")
    assert "trained again" in read_records("third")[0].reason


def test_a_metric_beyond_float32_is_kept(task_job, environment):
    body = "def metric(self, model, batch): return batch['y'].double() * 0 + 1e50"
    job = task_job(body, rule="dense", measure="accuracy")
    record = run_cell(job, None, Trainings(), environment)
    assert (record.status, record.reason) == ("ok", "")
    assert record.accuracy.dense.mean == pytest.approx(1e50)


@pytest.mark.slow
def test_workers_train_a_task_as_one_process_does(project, regrad_command):
    line = (
        "bench --task mine.py:Mine --rule topk:k=2 --rule topk:k=4 --method hooks "
        "--measure accuracy --tune 2 --threads 1 --out"
    )
    assert regrad_command(line, "alone").exit_code == 0
    assert regrad_command(line, "shared", "--workers", 2).exit_code == 0
    alone, shared = (
        {str(each.cell.rule): (each.accuracy, each.digests) for each in read_records(run)}
        for run in ("alone", "shared")
    )
    assert len(shared) == 2 and shared == alone
