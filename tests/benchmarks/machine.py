"""The lines that a benchmark's output starts with."""

import torch

from regrad_bench.execution.environment import describe_environment


def print_machine(isa=None):
    """Call it once torch's threads are set. `isa` is for another kernel than the sparse one."""
    machine = describe_environment("", None)
    isa = isa or machine.isa or "no CPU kernel"
    print(f"{machine.cpu}, {isa}, {machine.threads} thread(s), torch {torch.__version__}")
    print(f"Commit {machine.commit}{', changed' if machine.dirty else ''}", flush=True)
