"""Where `advise`'s limit lies: each leaderboard entry's gradient error, beside how it ended.

Freezing and pruning are left out, since they train other parameters than dense. It times nothing.

    python tests/benchmarks/error_limit.py --data CIFAR-10-images
"""

from dataclasses import replace

import click
from machine import print_machine
from tabulate import tabulate

from regrad_bench.advice.choice import ERROR_LIMIT
from regrad_bench.config.grid import load_blocks
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.leaderboard.committed import committed_results
from regrad_bench.leaderboard.entries import BOARD
from regrad_bench.leaderboard.protocol import LAYOUT
from regrad_bench.leaderboard.standings import rank_tasks
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.treatments.catalog import build_treatment


def error_of(task, setup, data):
    flags = setup._asdict() | {"task": task, "data": data, "measure": "gradient_error"}
    (job,) = plan_jobs(load_blocks(None, flags))
    workload = replace(job.workload(), layout=LAYOUT)
    stages = build_treatment(job.rule).unchecked_stages
    *_, record = stages(Record(job.cell, "ok", None), workload, job.measures, Trainings())
    return record.gradient_error


@click.command(help=__doc__)
@click.option("--data", required=True, help="The JPEG copy of CIFAR-10.")
def main(data):
    print_machine()
    rows = []
    for ranked in rank_tasks(BOARD, list(BOARD.tasks), committed_results(BOARD)):
        for standing in ranked.standings:
            setup = standing.entry.setups[ranked.task]
            if standing.is_dense or "freeze" in setup.rule or "prune" in setup.rule:
                continue
            error = error_of(ranked.task, setup, data)
            ending = 100 * standing.change.mean, "yes" if standing.speedup else "no"
            figures = error.value, error.whole, error.median
            rows.append((*figures, ranked.task, standing.entry.name, *ending))
    headers = "error", "whole", "median", "task", "entry", "points", "reaches dense accuracy"
    formats = (".3f",) * 3 + ("", "", "+.1f")
    print(f"\n{tabulate(sorted(rows), headers, 'github', floatfmt=formats)}\n")
    for side, is_within in ("Up to", True), ("Above", False):
        verdicts = [row[-1] for row in rows if (row[0] <= ERROR_LIMIT) == is_within]
        print(f"{side} {ERROR_LIMIT}: {verdicts.count('yes')} of {len(verdicts)} reach it.")


if __name__ == "__main__":
    main()
