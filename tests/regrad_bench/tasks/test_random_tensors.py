"""The cases of `make bench-gpu`, on tiny layers."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import regrad
from regrad_bench.config.cells import combinations
from regrad_bench.config.grid import load_blocks
from regrad_bench.errors import UserError
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.execution.runner import run_jobs
from regrad_bench.tasks.random_tensors import RESNET_50_CONVOLUTIONS
from regrad_bench.treatments.catalog import build_rule

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def gpu_jobs():
    return plan_jobs(load_blocks("gpu", {"device": "cpu"}))


@pytest.fixture
def tiny(make_jobs):
    return lambda **flags: make_jobs(**{"data": "random-tensors", "batch": 3, "size": 4} | flags)


def convolutions_run(job):
    """The (channels, side, stride) of each that gets the rule."""
    workload, seen = job.task.load(replace(job.cell, device="meta")), Counter()
    model, batch = workload.model(), workload.first_batch()
    chosen = regrad.select_layers(model, {"conv": torch.nn.Conv2d}.get(*job.cell.layers * 2))
    threes = [m for m in model.modules() if getattr(m, "kernel_size", 0) == (3, 3)]
    assert [*chosen.values()] == threes
    for layer in threes:
        layer.register_forward_pre_hook(
            lambda conv, x: seen.update([(conv.out_channels, x[0].shape[2], conv.stride[0])])
        )
    model(*batch.inputs)
    return seen


def test_the_grids_convolutions_are_resnet_50s(gpu_jobs):
    by_model = {job.cell.model: job for job in gpu_jobs}
    assert convolutions_run(by_model["resnet50"]) == RESNET_50_CONVOLUTIONS
    assert convolutions_run(by_model["resnet50_convs"]) == RESNET_50_CONVOLUTIONS
    singles = [convolutions_run(job) for name, job in by_model.items() if "conv3x3" in name]
    assert sum(singles, Counter()) == Counter([*RESNET_50_CONVOLUTIONS])


def test_the_grid_has_the_rules_methods_and_launches_of_the_committed_figures(gpu_jobs):
    page = (ROOT / "results/gpu/h100.md").read_text(encoding="utf-8")
    rows = [line[2:].split(" | ") for line in page.splitlines() if "| ok" in line]
    cases = {"Linear": "linear", "ResNet-50,": "resnet50", "ResNet-50's": "resnet50_convs"}

    def model(case):
        kind, *words = case.split()
        return cases.get(kind) or f"conv3x3:channels={words[0]},stride={words[-1]}"

    committed = {
        (model(case), eval(rule, vars(regrad)), method, launch)
        for case, rule, method, _, launch, *_ in rows
    }
    cells = [job.cell for job in gpu_jobs if job.cell.rule.name != "int8"]
    planned = {
        (cell.model.removesuffix(":width=8192"), build_rule(cell.rule), cell.method, cell.launch)
        for cell in cells
    }
    assert planned > committed != set()
    assert len(cells) == len(planned) == 10 * 3 * 3  # cases, rules, and methods by launch
    assert {(cell.batch, cell.dtype) for cell in cells} == {(256, "bfloat16"), (1024, "bfloat16")}
    devices = {each["device"] for block in load_blocks("gpu", {}) for each in combinations(block)}
    assert devices == {"cuda"}


def test_the_grid_times_int8_on_the_wide_linear_layer(gpu_jobs):
    cells = [job.cell for job in gpu_jobs if job.cell.rule.name == "int8"]
    assert {(cell.model, cell.batch, cell.dtype, cell.method) for cell in cells} == {
        ("linear:width=8192", 8192, "bfloat16", "fused_cuda")
    }
    assert len({(build_rule(cell.rule).passes, cell.launch) for cell in cells}) == 4


@pytest.mark.parametrize(
    ("model", "has_input_gradient"),
    [("linear:width=5", True), ("resnet50_convs", True), ("mlp:width=8", False)],
)
def test_a_timed_step_has_the_gradients_of_the_checked_loss(tiny, model, has_input_gradient):
    (job,) = tiny(model=model, layers=[])
    workload, grads = job.workload(), []
    batch = workload.first_batch()
    for loss_of in (batch.loss_of, lambda model: batch.loss(model(*batch.inputs))):
        network, inputs = workload.model(), []
        network.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.extend(args))
        loss_of(network).backward()
        assert all((x.grad is not None) == has_input_gradient for x in inputs)
        grads.append([leaf.grad for leaf in (*network.parameters(), *inputs)])
    torch.testing.assert_close(*grads)
    assert grads[0][0].abs().sum() > 0


def test_each_method_is_checked_and_timed(tiny, triton_device, environment, in_process):
    jobs = tiny(
        model="linear:width=8",
        layers="linear",
        rule="topk:k=2,scope=channel",
        method=["fused_cuda", "function"],
        device=str(triton_device),
        dtype="float16",
        measure="speed",
    )
    records = list(run_jobs(jobs, environment))
    assert [[*record.methods.values()] for record in records] == [["fused_cuda"], ["function"]]
    assert torch.backends.cudnn.benchmark
    for record in records:
        assert record.status == "ok" and record.speed.rule.backward > 0


def test_layers_side_by_side_are_checked_and_a_cpu_has_no_graphs(tiny, environment, in_process):
    jobs = tiny(model="conv3x3:channels=8,stride=2", layers="conv", launch=["graph", "eager"])
    graph, eager = run_jobs(jobs, environment)
    assert (graph.status, graph.speed) == ("unsupported", None) and "CUDA" in graph.reason
    assert eager.status == "ok" and eager.speed and eager.memory and eager.check.layers
    assert graph.layout == eager.layout is not None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "linear", "measure": "accuracy"}, "has no accuracy to measure"),
        ({"model": "conv3x4"}, "Did you mean 'conv3x3'"),
        ({"model": "linear:width=0"}, "width is a whole number"),
    ],
)
def test_mistakes_are_refused_before_the_run(tiny, flags, message):
    with pytest.raises(UserError, match=message):
        tiny(**flags)


# As on a machine with only torch, torchvision, NumPy, msgspec and click. Workers run this too.
BARE = """
import importlib.metadata as metadata, sys
absent = "charset_normalizer matplotlib pandas safetensors scipy submitit tabulate tqdm"
sys.modules["torch_pruning"] = None
sys.modules.update(dict.fromkeys(absent.split()))
version = metadata.version
metadata.version = lambda name: version("not-installed" if name == "regrad" else name)
"""


@pytest.fixture
def make_bench_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{tmp_path}" exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    return lambda flags: subprocess.run(
        ["make", "-sC", ROOT, "bench-gpu", f"PYTHON={python}", f"ARGS={flags}"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def test_it_asks_for_a_gpu(make_bench_gpu, tmp_path):
    done = make_bench_gpu(f"--out {tmp_path / 'run'}")
    assert done.returncode and "no device 'cuda'" in done.stderr


def test_it_keeps_records_without_the_suites_other_packages(make_bench_gpu, tmp_path):
    flags = (
        "--model linear:width=8 --layers linear --size 1 --batch 4 --rule topk:k=2 --method hooks"
    )
    done = make_bench_gpu(f"{flags} --device cpu --dtype float32 --out {tmp_path / 'run'}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "for want of matplotlib, pandas, tabulate" in done.stderr
    eager, graph = map(json.loads, (tmp_path / "run/records.jsonl").read_text().splitlines())
    assert (eager["status"], graph["status"]) == ("ok", "unsupported")
    assert eager["speed"]["step"]["low"] > 0 and eager["environment"]["versions"]["regrad"]
