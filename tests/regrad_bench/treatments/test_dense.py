from dataclasses import dataclass

import torch
from torch import nn

from regrad_bench.execution.runner import run_jobs
from regrad_bench.measure import speed
from regrad_bench.treatments.dense import Dense, baseline


def test_autocast_computes_in_bfloat16_and_returns_float32():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    wanted = nn.functional.linear(x.bfloat16(), model.weight.bfloat16(), model.bias.bfloat16())
    Dense(autocast=True).attach(model)
    torch.testing.assert_close(model(x), wanted.float(), rtol=0, atol=0)


def test_a_plain_dense_cell_is_its_own_baseline(make_jobs, environment, in_process):
    (record,) = run_jobs(make_jobs(rule="dense", measure=["memory", "accuracy"]), environment)
    assert (record.status, record.check) == ("ok", None)
    assert record.memory.rule == record.memory.dense
    assert record.accuracy.rule == record.accuracy.dense
    assert record.accuracy.steps == 144 // 16


def test_every_model_of_every_compiled_cell_runs_compiled(
    make_jobs, environment, in_process, monkeypatch
):
    steps = {}

    def compile_anew(model):
        """A backend for each model, so that none can use another's graph."""
        steps[number := len(steps)] = []
        stock(model, backend=lambda graph, _: lambda *x: steps[number].append(1) or graph(*x))

    stock = nn.Module.compile
    monkeypatch.setattr(nn.Module, "compile", compile_anew)
    monkeypatch.setattr(speed, "MIN_TRIALS", 9)
    jobs = make_jobs(rule="dense:compile=true", measure="speed", batch=[8, 16])
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=12):
        assert [record.status for record in run_jobs(jobs, environment)] == ["ok", "ok"]
    assert len(steps) == 18
    assert all(steps.values())


def test_a_baseline_is_one_field_and_may_take_a_value():
    log = []

    @dataclass(frozen=True)
    class More(Dense):
        switch: bool = baseline(log.append)
        glob: str = baseline(lambda model, value: log.append(value), "", first=True)

    More().attach("model")
    More(switch=True, glob="stem.*").attach("model")
    assert log == ["stem.*", "model"]
