"""The order of a fanned-out run, with a pool that runs each task on a copy of its arguments."""

import pickle
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from regrad_bench.estimate import estimate_seconds
from regrad_bench.fanout.phases import run_phases
from regrad_bench.layouts import choose_layout
from regrad_bench.measure import accuracy
from regrad_bench.options import Options
from regrad_bench.runner import run_jobs
from regrad_bench.tasks import Tasks
from regrad_bench.worker import WorkerDied


class AllAtOnce:
    """No task of a phase learns from another, and the last ends first."""

    def __init__(self, fatal=lambda _: False):
        self.ran, self.fatal = [], fatal

    def run(self, tasks, *, timed):
        for task in reversed(list(tasks)):
            self.ran.append((task, timed))
            args = pickle.loads(pickle.dumps(task.args))
            yield task, WorkerDied("died") if self.fatal(task) else task.function(*args)


@pytest.fixture
def fan_out(environment, in_process):
    def fan_out(jobs, pool):
        records = run_phases(jobs, Tasks(jobs, environment, Options(), [], []), pool)
        return sorted(records, key=lambda record: (record.cell.batch, str(record.cell.rule)))

    return fan_out


def test_it_ends_like_a_run_in_order_and_repeats_no_work(
    make_jobs, environment, fan_out, monkeypatch
):
    jobs = [
        *make_jobs(rule="topk:k=1", seeds=2, measure=["speed", "accuracy"]),
        *make_jobs(rule="topk:k=2", seeds=2, measure=["memory", "accuracy"]),
        *make_jobs(rule="topk:k=3", measure="speed"),
    ]
    in_order = list(run_jobs(jobs, environment))
    monkeypatch.setattr(accuracy, "train", train := Mock(wraps=accuracy.train))

    records = fan_out(jobs, pool := AllAtOnce())

    def without_times(records):
        return [replace(record, speed=bool(record.speed)) for record in records]

    assert without_times(records) == without_times(in_order)
    assert sorted(call.args[2] for call in train.call_args_list if not call.args[1]) == [0, 1]
    assert [timed for task, timed in pool.ran if choose_layout in task.args] == [True]
    for task, timed in pool.ran[1:]:
        assert timed == ("speed" in task.job.measures) != ("accuracy" in task.job.measures)


def test_a_death_costs_only_its_cells_and_keeps_what_was_timed(make_jobs, fan_out):
    jobs = make_jobs(batch=[8, 16], rule=["topk:k=1", "topk:k=2"], measure=["speed", "accuracy"])

    def fatal(task):
        if choose_layout in task.args:
            return task.job.cell.batch == 8
        return "accuracy" in task.job.measures and str(task.job.cell.rule) != "topk:k=2"

    assert [(r.status, r.reason, bool(r.speed)) for r in fan_out(jobs, AllAtOnce(fatal))] == [
        ("error", "died", False),
        ("error", "died", False),
        ("error", "died", True),
        ("ok", "", True),
    ]


def test_plugins_in_another_folder_reach_every_phase(make_jobs, fan_out):
    examples = Path(__file__).parents[3] / "examples"
    rules = [f"{examples}/plugin_rule.py:ClipExamples:limit={limit}" for limit in (1e-9, 9)]
    model = f"{examples}/plugin_model.py:build"
    jobs = make_jobs(model=model, rule=rules, measure=["speed", "accuracy"])
    assert estimate_seconds(jobs) > 0
    clipped, untouched = fan_out(jobs, pool := AllAtOnce())
    assert untouched.accuracy.rule == untouched.accuracy.dense == clipped.accuracy.dense
    assert clipped.accuracy.rule != clipped.accuracy.dense
    assert [task.job.rule.name for task, _ in pool.ran].count("dense") == 1
