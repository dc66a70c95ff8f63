"""What is wrong with a task is told with its file and line, and costs only its own cells."""

import re
from pathlib import Path
from unittest.mock import Mock

import pytest

from regrad_bench.errors import UserError
from regrad_bench.execution.cell import run_cell
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import read_records

LOSS, METRIC = "def loss(self, model, batch):", "def metric(self, model, batch):"
DATA, MODEL = "def data(self):", "def model(self):"
SPLITS = "a, b, c = super().data();"
# Each body has a line that ends in `#`, which the message must name.
MISTAKES = {
    "def __init__(self):\n 1 / 0 #": "Mine.__init__ fails: ZeroDivisionError",
    f"{MODEL}\n raise OSError('no weights') #": "Mine.model fails: OSError: no weights",
    f"{MODEL} #\n nn.Linear(4, 1)": "gives None, not a torch.nn.Module",
    f"{MODEL} #\n return nn.ReLU()": "without parameters",
    f"net = nn.Linear(4, 1)\n{MODEL} #\n return self.net": "the same layers each time",
    f"{DATA}\n sys.exit('no files') #": "Mine.data fails: SystemExit: no files",
    f"{DATA} #\n {SPLITS} return [], b, c": "an empty train split",
    f"{DATA} #\n {SPLITS} return a, [], c": "an empty validation split",
    f"{DATA} #\n {SPLITS} return dict(train=a, val=b, test=[])": "an empty test split",
    f"{DATA} #\n {SPLITS} return dict(train=a, test=c)": "the splits ['train', 'test'], not",
    f"{DATA} #\n {SPLITS} return a, c": "gives 2 values, not",
    f"{DATA} #\n {SPLITS} return a, iter(b), c": "needs a Dataset with __len__",
    f"{DATA} #\n {SPLITS} return torch.utils.data.DataLoader(a), b, c": "Return its .dataset",
    f"{DATA} #\n {SPLITS} return a[:7], b, c": "7 training examples, which is less than a batch",
    f"{DATA} #\n {SPLITS} return a, b, torch.utils.data.Subset(c, [0, 99])": (
        "at example 1 of the test split: IndexError"
    ),
    f"{DATA} #\n return [[torch.ones(n) for n in range(1, 9)]] * 3": "define `collate`",
    f"def collate(self, _): return numpy.random.default_rng().random()\n{DATA} #\n"
    " return super().data()": "differs between two readings",
    "def collate(self, examples):\n return examples['x'] #": "Mine.collate fails: TypeError",
    f"{LOSS}\n return model(batch['image']) #": "Mine.loss fails: KeyError: 'image'",
    "def loss(self, output): #\n pass": "takes 2 positional arguments",
    f"{LOSS} #\n return model(batch['x'])": "a tensor of shape (8, 1), not a scalar",
    f"{LOSS} #\n return super().loss(model, batch).item()": "type float, not a scalar",
    f"{LOSS} #\n return super().loss(model, batch).detach()": "without a gradient",
    f"{LOSS} #\n return super().loss(self.model(), batch)": "no gradient to the model",
    f"{LOSS} #\n return super().loss(model, batch) * torch.nan": "gives nan",
    f"{LOSS} #\n return model(batch['x']).exp().add_(1).sum()": "fails in the backward pass",
    f"{METRIC}\n assert False, 'to do' #": "Mine.metric fails: AssertionError: to do",
    f"{METRIC} #\n return model(batch['x']).mean()": "shape (), not one number for each of",
    f"{METRIC} #\n return model(batch['x']).view(2, 4)": "shape (2, 4), not one number",
    f"{METRIC} #\n return torch.ones(8)": "each of the batch's 1 examples",
    f"{METRIC} #\n return dict(error=0)": "type dict, not one number",
    f"{METRIC} #\n return batch['y'] * 0 / 0": "NaN or infinity",
}


@pytest.mark.parametrize("body", MISTAKES, ids=MISTAKES.values())
def test_the_cell_is_an_error_that_names_the_line(task_job, environment, tmp_path, body):
    job = task_job(body, rule="dense", measure="accuracy")
    record = run_cell(job, None, Trainings(), environment)
    lines = (tmp_path / "mine.py").read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if text.endswith("#"))
    assert record.status == "error"
    assert MISTAKES[body] in record.reason
    assert f"(mine.py, line {line})" in record.reason
    assert str(tmp_path) not in record.reason


def test_the_run_goes_on_and_resumes_once_the_task_is_mended(
    regrad_command, write_task, tmp_path, monkeypatch
):
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    monkeypatch.chdir(tmp_path)
    write_task(f"{DATA} return open('splits') and super().data()", "broken.py")
    write_task()
    line = "bench --task broken.py:Mine --task mine.py:Mine --layers 0 --method hooks"
    line += " --measure memory --out run"
    assert regrad_command(line).exit_code == 1
    assert [record.status for record in read_records("run")] == ["error", "ok"]
    Path("splits").touch()
    assert "1 cells done, 1 to run" in regrad_command(line).output
    assert [record.status for record in read_records("run")] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        ("pass", {"model": "mlp"}, "Leave out model."),
        ("pass", {"data": "random-tensors", "size": 8}, "Leave out data and size."),
        ("pass", {"per_class": 2}, "Leave out per_class."),
        ("pass", {"augment": True, "normalise": False}, "Leave out augment and normalise."),
        ("pass", {"settings": ":width=3"}, "setting 'width'"),
        ("pass", {"layers": "head"}, "head"),
        ("def __init__(self, width): pass", {}, "missing a required argument: 'width'"),
        ("loss = regrad_bench.Task.loss", {}, "must define loss"),
        ("metric = regrad_bench.Task.metric", {"measure": "accuracy"}, "needs a method `metric`"),
        ("pass", {"settings": "s"}, "Did you mean 'Mine'"),
        ("defaults = {'epoch': 2}", {}, "Did you mean 'epochs'"),
        ("defaults = {'device': 'cpu'}", {}, "Unknown setting 'device'"),
        ("defaults = {'batch': 0}", {}, "Mine: Expected `int` >= 1"),
        ("defaults = {'optimizer': 'lion'}", {}, "Unknown optimizer 'lion'"),
        ("defaults = {'lr': [0.1, 0.2]}", {}, "one value"),
        ("defaults = {'optimizer': torch.optim.Adam}", {}, "plain values"),
    ],
)
def test_settings_are_refused_before_anything_runs(task_job, body, flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        task_job(body, **flags)


def test_a_class_that_is_no_task_is_refused(regrad_command, tmp_path):
    (file := tmp_path / "plain.py").write_text("class Plain: pass")
    result = regrad_command("check --task", f"{file}:Plain")
    assert result.exit_code and "is not a subclass of regrad_bench.Task" in result.output


@pytest.mark.parametrize(
    ("body", "rule", "message"),
    [
        ("pass", "prune", "A task of your own takes a rule or a baseline, not prune."),
        ("metric_name = 3", "dense", "metric_name must be text"),
        ("higher_is_better = 'no'", "dense", "must be True or False"),
    ],
)
def test_other_refusals(task_job, environment, body, rule, message):
    record = run_cell(task_job(body, rule=rule), None, Trainings(), environment)
    assert record.status == "error" and message in record.reason
