"""A user's own rule, and the rules that act around a layer, as cells."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from regrad_bench.cell import run_cell
from regrad_bench.errors import UserError
from regrad_bench.rule_specs import build_rule, parse_rule
from regrad_bench.trainings import Trainings
from regrad_bench.worker import Worker

MINE = """from dataclasses import dataclass

import regrad


@dataclass(frozen=True)
class Clip(regrad.EditRule):
    limit: float = 1.0
    on = "weight_grad"

    def change(self, grad, ctx):
        return grad.clamp(-self.limit, self.limit)
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # restores the path afterwards
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def run(job, environment, call=lambda function, *args: function(*args)):
    environment = replace(environment, threads=torch.get_num_threads())
    return call(run_cell, job, "contiguous", Trainings(), environment)


def test_a_users_rule_runs_in_the_child_process(make_jobs, environment):
    jobs = make_jobs(rule="mine.py:Clip:limit=1e-4", method=["hooks", "function"], measure=[])
    with closing(Worker()) as worker:
        records = [run(job, environment, worker.call) for job in jobs]
    assert [(record.status, record.reason) for record in records] == [("ok", "")] * 2
    assert all(layer.relative_error > 0.5 for record in records for layer in record.check.layers)
    assert str(records[0].cell.rule) == "mine.py:Clip:limit=0.0001"


@pytest.mark.parametrize(
    "rule", ["stop:on=weight", "stop:on=input", "straight_through", "transform"]
)
def test_the_rules_around_a_layer_run_as_cells(rule, make_jobs, environment, few_pairs):
    (job,) = make_jobs(rule=rule, method="auto", measure="speed")
    record = run(job, environment)
    assert (record.status, record.reason) == ("ok", "")
    assert record.methods == {"fc1": "function", "fc2": "function"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_with_a_file_beside_it(mine, encoding):
    mine.write_text(MINE, encoding=encoding, newline="\r\n")
    folder = mine.with_name("my rules")
    folder.mkdir()
    (folder / "beside_the_plugin.py").write_text("LIMIT = 3")
    (folder / "a.py").write_text(
        f"{MINE}\nfrom beside_the_plugin import *\nb = lambda: Clip(LIMIT)"
    )
    assert build_rule(parse_rule(f"{mine}:Clip: limit=2")).limit == 2
    assert build_rule(parse_rule("my rules/a.py:b")).limit == 3


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (MINE.encode(), "mine.py", "mine.py:MyName"),
        (MINE.encode(), "mien.py:Clip", "Did you mean 'mine.py'"),
        (MINE.encode(), "mine.py:clip", "Did you mean 'Clip'"),
        (MINE.encode(), "mine.py:Clip:limt=1", "Did you mean 'limit'"),
        (MINE.encode("utf-16"), "mine.py:Clip", "UTF-8"),
        (b"1 / 0", "mine.py:Clip", "mine.py fails .*ZeroDivisionError"),
        (b"def build(): pass", "mine.py:build", "NoneType, not a regrad rule"),
        (b"def build(): return {}[1]", "mine.py:build", "KeyError"),
    ],
)
def test_a_mistake_gives_one_clear_message(mine, source, text, message):
    mine.write_bytes(source)
    with pytest.raises(UserError, match=message):
        parse_rule(text)
