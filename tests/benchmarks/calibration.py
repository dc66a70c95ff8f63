"""Is the stopwatch right? Run it on a quiet machine; it takes about 25 minutes.

1. Dense against dense: how many intervals cover 1?
2. Runs with and without a planted slowdown: what does `regrad compare` say of each two sets
   of repeats?
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import combinations, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import click
from click.testing import CliRunner
from machine import print_machine
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import regrad
from regrad_bench.cli import main
from regrad_bench.config.grid import load_blocks
from regrad_bench.data import load_data
from regrad_bench.execution.environment import describe_environment
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.measure.speed import measure_speed
from regrad_bench.records import Record, append_record, read_records
from regrad_bench.tasks.classification import ImageWorkload
from regrad_bench.treatments.catalog import build_rule

PLANTED = 0.1
METHODS = ["fused_cpu", "hooks"]  # the slowdown goes into the first alone
LEAST_COVERED = 17 / 20
REPEATS = 5  # runs in a set


def workloads(model: str, batch: int) -> list[ImageWorkload]:
    jobs = plan_jobs(load_blocks(None, {"model": model, "batch": batch, "method": METHODS}))
    return [
        ImageWorkload(j.cell, load_data(j.task.source, j.cell.size), layout="channels_last")
        for j in jobs
    ]


def dense_against_dense(workload: ImageWorkload, repeats: int) -> bool:
    speeds = [measure_speed(workload, lambda _: None) for _ in range(repeats)]
    covered = {}
    for part in ("step", "backward"):
        speedups = [getattr(speed, part) for speed in speeds]
        covered[part] = sum(each.low <= 1 <= each.high for each in speedups)
        medians = [each.median for each in speedups]
        print(
            f"Dense against dense, {part}: {covered[part]} of {repeats} intervals cover 1; "
            f"medians {min(medians):.3f} to {max(medians):.3f}; "
            f"typically ±{median(each.high - each.low for each in speedups) / 2:.1%} "
            f"from {median(speed.builds for speed in speeds):.0f} trials"
        )
    return min(covered.values()) >= LEAST_COVERED * repeats


def slow_down(model: nn.Module) -> None:
    """End each of the model's steps with real waiting: a fraction of the time that it has taken."""
    starts: list[float] = []
    model.register_forward_pre_hook(lambda *_: starts.append(perf_counter()))

    def wait(*_: object) -> None:
        if starts:  # else it is another model's step
            until = perf_counter() + PLANTED * (perf_counter() - starts.pop())
            while perf_counter() < until:
                pass

    register_optimizer_step_post_hook(wait)


def attach(model: nn.Module, workload: ImageWorkload, planted: bool) -> None:
    regrad.apply(model, build_rule(workload.cell.rule), method=workload.cell.method)
    if planted and workload.cell.method == METHODS[0]:
        slow_down(model)


def make_run(folder: Path, model: str, batch: int, planted: bool) -> None:
    folder.mkdir(parents=True)
    environment = describe_environment("calibration", None)
    for workload in workloads(model, batch):
        speed = measure_speed(workload, partial(attach, workload=workload, planted=planted))
        append_record(folder, Record(workload.cell, "ok", environment, speed=speed))


def verdicts(a: Path, b: Path) -> list[str]:
    """The lines of `regrad compare` that claim a change."""
    result = CliRunner().invoke(main, ["compare", str(a), str(b)], catch_exceptions=False)
    lines = [line for line in result.output.splitlines() if line.startswith(("worse", "better"))]
    assert result.exit_code == any(line.startswith("worse") for line in lines), result.output
    return lines


def planted_slowdown(root: Path, model: str, batch: int, runs: int) -> bool:
    clean, slow = (
        [root / f"{kind}{n // REPEATS}" / str(n) for n in range(runs)] for kind in ("clean", "slow")
    )
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a process each, as runs have
        for both in zip(clean, slow, strict=True):
            for folder in both:
                pool.submit(make_run, folder, model, batch, folder in slow).result()
    for name, folders in (("as it is", clean), ("slowed", slow)):
        speedups = (read_records(folder)[0].speed.step.median for folder in folders)
        print(f"Step speed-ups of {METHODS[0]}, {name}: {', '.join(f'{s:.3f}' for s in speedups)}")
    sets = ([run.parent for run in kind[REPEATS - 1 :: REPEATS]] for kind in (clean, slow))
    return tells_apart(f"{REPEATS} runs a side", *sets)


def tells_apart(title: str, clean: list[Path], slow: list[Path]) -> bool:
    differing = [verdicts(a, b) for a, b in product(clean, slow)]
    alike = [verdicts(a, b) for kind in (clean, slow) for a, b in combinations(kind, 2)]
    hits = sum(any(x.startswith("worse") and METHODS[0] in x for x in each) for each in differing)
    alarms = sum(map(bool, alike))
    print(f"{title}, a planted {PLANTED:.0%} slowdown: found in {hits} of {len(differing)}")
    print(f"{title}, the same code: a false alarm in {alarms} of {len(alike)}")
    return hits >= 0.9 * len(differing) and alarms <= 0.05 * len(alike)


@click.command(help=__doc__)
@click.option("--model", default="small_cnn", show_default=True)
@click.option("--batch", default=16, show_default=True)
@click.option("--repeats", default=20, type=click.IntRange(1), help="Of dense against dense.")
@click.option("--runs", default=15, type=click.IntRange(2 * REPEATS), help="Slowed, and not.")
def calibrate(model: str, batch: int, repeats: int, runs: int) -> None:
    print_machine()
    print(f"{model} at batch {batch}")
    covers = dense_against_dense(workloads(model, batch)[0], repeats)
    with TemporaryDirectory() as root:
        finds = planted_slowdown(Path(root), model, batch, runs)
    sys.exit(not (covers and finds))


if __name__ == "__main__":
    calibrate()
