"""`--autocast` and `--compile`."""

import copy
from dataclasses import dataclass
from functools import partialmethod

import pytest
import torch
from torch import nn

from regrad_bench.execution.runner import run_jobs
from regrad_bench.records import read_records
from regrad_bench.tasks.modes import compile_model, run_in_bfloat16
from regrad_bench.treatments.dense import Dense

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Output:
    logits: torch.Tensor


class Keywords(nn.Linear):
    def forward(self, *, x, kind):
        return kind(logits=super().forward(x))


@pytest.fixture
def compiled_runs(monkeypatch):
    """For each run of a compiled graph with a Linear layer, whether it computes in bfloat16."""
    runs = []

    def backend(graph, _):
        nodes = [node for part in graph.modules() for node in part.graph.nodes]
        layers = [node for node in nodes if node.target is nn.functional.linear]
        low = [node.meta["example_value"].dtype == torch.bfloat16 for node in layers[:1]]
        return lambda *x: runs.extend(low) or graph(*x)

    torch.compiler.reset()
    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=backend))
    return runs


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["dict", "dataclass", "transformers"])
def test_keywords_go_in_and_any_output_comes_back_in_float32(kind, compiled, compiled_runs):
    from transformers.modeling_outputs import CausalLMOutput

    kind = {"dict": dict, "dataclass": Output, "transformers": CausalLMOutput}[kind]
    run_in_bfloat16(model := Keywords(8, 8))
    if compiled:
        compile_model(model)
    output = model(x=X, kind=kind)
    wanted = nn.functional.linear(X.bfloat16(), model.weight.bfloat16(), model.bias.bfloat16())
    assert type(output) is kind
    logits = output["logits"] if kind is dict else output.logits
    torch.testing.assert_close(logits, wanted.float(), rtol=0, atol=0)
    assert (list(model.state_dict()), any(compiled_runs)) == (["weight", "bias"], compiled)


def test_a_copy_under_autocast_runs_its_own_weights():
    run_in_bfloat16(model := nn.Linear(8, 8, bias=False))
    nn.init.zeros_((twin := copy.deepcopy(model)).weight)
    assert (twin(X).any(), model(X).any()) == (False, True)


def test_compiling_a_sequential_keeps_its_autocast(compiled_runs):
    Dense(autocast=True, compile=True).attach(model := nn.Sequential(nn.Linear(8, 8)))
    model(input=X)
    assert compiled_runs == [True]


def test_the_flag_holds_in_the_check_and_on_both_sides(regrad_command, stripes, tmp_path):
    for name, flag in ("plain", ""), ("low", "--autocast"):
        line = f"bench --model mlp --rule topk:keep=1 --method hooks --epochs 1 --seeds 1 {flag}"
        more = "--measure", "memory,accuracy", "--data", stripes, "--out", tmp_path / name
        assert regrad_command(line, *more).exit_code == 0
    (plain,), (low,) = read_records(tmp_path / "plain"), read_records(tmp_path / "low")
    assert (low.cell.autocast, "--autocast" in low.environment.command) == (True, True)
    assert plain.check.max_error < 1e-5 < low.check.max_error
    assert plain.memory.dense != low.memory.dense
    dense, rule = (side.trainings[0].curve for side in (low.accuracy.dense, low.accuracy.rule))
    assert plain.accuracy.dense.trainings[0].curve != dense == rule


def test_a_lone_layer_stays_a_stock_one(make_jobs, environment, in_process):
    lone = {"model": "linear:width=32", "data": "random-tensors", "layers": "linear"}
    rule = "topk:keep=0.5+transform"
    jobs = make_jobs(**lone, rule=rule, method="function", autocast=True, measure="memory")
    (record,) = run_jobs(jobs, environment)
    assert (record.status, record.reason) == ("ok", "")


def test_modes_tell_layouts_apart(make_jobs):
    jobs = make_jobs(autocast=[False, True], compile=[False, True])
    assert len({job.layout_key for job in jobs}) == 4


def test_both_sides_run_compiled(make_workload, compiled_runs):
    workload = make_workload(compile=True, autocast=True)
    for attach in None, Dense(checkpoint=True).attach:
        compiled_runs.clear()
        workload.first_batch().loss_of(workload.model(attach))
        assert any(compiled_runs)


def test_the_check_takes_a_compiled_step(make_jobs, environment, in_process, monkeypatch):
    def spoiling(graph, _):
        return lambda *x: [y * torch.nan if y.requires_grad else y for y in graph(*x)]

    statuses, stock = [], nn.Module.compile
    for backend in "eager", spoiling:
        monkeypatch.setattr(nn.Module, "compile", partialmethod(stock, backend=backend))
        jobs = make_jobs(compile=True, method="fused_select", measure=[])
        (record,) = run_jobs(jobs, environment)
        statuses.append((record.status, "once compiled" in record.reason))
    assert statuses == [("ok", False), ("wrong", True)]
