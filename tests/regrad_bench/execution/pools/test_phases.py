"""The order of a fanned-out run, with a pool that runs each call on a copy of its arguments."""

import pickle
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from regrad_bench.config.options import Options
from regrad_bench.execution.calls import Calls
from regrad_bench.execution.estimate import estimate_seconds
from regrad_bench.execution.layouts import choose_layout
from regrad_bench.execution.pools.phases import run_phases
from regrad_bench.execution.runner import run_jobs
from regrad_bench.execution.worker import WorkerDied
from regrad_bench.measure import accuracy


class AllAtOnce:
    """No call of a phase learns from another, and the last ends first."""

    def __init__(self, fatal=lambda _: False):
        self.ran, self.fatal = [], fatal

    def run(self, calls, *, timed):
        for call in reversed(list(calls)):
            self.ran.append((call, timed))
            args = pickle.loads(pickle.dumps(call.args))
            yield call, WorkerDied("died") if self.fatal(call) else call.function(*args)


@pytest.fixture
def fan_out(environment, in_process):
    def fan_out(jobs, pool):
        records = run_phases(jobs, Calls(jobs, environment, Options(), [], []), pool)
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
    assert sorted(call.args[2].seed for call in train.call_args_list if not call.args[1]) == [0, 1]
    assert [timed for call, timed in pool.ran if choose_layout in call.args] == [True]
    for call, timed in pool.ran[1:]:
        assert timed == ("speed" in call.job.measures) != ("accuracy" in call.job.measures)


def test_a_death_costs_only_its_cells_and_keeps_what_was_timed(make_jobs, fan_out):
    jobs = make_jobs(batch=[8, 16], rule=["topk:k=1", "topk:k=2"], measure=["speed", "accuracy"])

    def fatal(call):
        if choose_layout in call.args:
            return call.job.cell.batch == 8
        return "accuracy" in call.job.measures and str(call.job.cell.rule) != "topk:k=2"

    assert [(r.status, r.reason, bool(r.speed)) for r in fan_out(jobs, AllAtOnce(fatal))] == [
        ("error", "died", False),
        ("error", "died", False),
        ("error", "died", True),
        ("ok", "", True),
    ]


def test_plugins_in_another_folder_reach_every_phase(make_jobs, fan_out):
    examples = Path(__file__).parents[4] / "examples"
    rules = [f"{examples}/plugin_rule.py:ClipExamples:limit={limit}" for limit in (1e-9, 9)]
    model = f"{examples}/plugin_model.py:build"
    jobs = make_jobs(model=model, rule=rules, measure=["speed", "accuracy"])
    assert estimate_seconds(jobs) > 0
    clipped, untouched = fan_out(jobs, pool := AllAtOnce())
    assert untouched.accuracy.rule == untouched.accuracy.dense == clipped.accuracy.dense
    assert clipped.accuracy.rule != clipped.accuracy.dense
    assert [call.job.rule.name for call, _ in pool.ran].count("dense") == 1


def test_cells_share_the_search_over_rates_of_a_reused_baseline(
    make_jobs, environment, in_process, monkeypatch
):
    untuned = list(run_jobs(make_jobs(rule="dense", measure="accuracy"), environment))
    jobs = make_jobs(rule=["topk:k=1", "topk:k=2"], measure="accuracy", tune=[0.5])
    monkeypatch.setattr(accuracy, "train", train := Mock(wraps=accuracy.train))
    list(run_phases(jobs, Calls(jobs, environment, Options(), untuned, []), AllAtOnce()))
    assert [call.args[2] for call in train.call_args_list if not call.args[1]] == [(0, 1, 0.5)]
