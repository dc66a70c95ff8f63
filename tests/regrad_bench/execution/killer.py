"""Runs a command into `alone`, and then into `killed` with SIGKILL at seeded moments.

Each attempt is a fork that runs its cells itself, so that torch is imported just once.
"""

import os
import random
import signal
import sys
from pathlib import Path

import torch

from regrad_bench import report
from regrad_bench.cli import main
from regrad_bench.execution import worker

KILLS = 6


def run(folder):
    main([*sys.argv[1:], "--out", folder], standalone_mode=False)


def count_calls(_module, _inputs):
    """Moments are counted in module calls, since a clock would put them elsewhere each time."""
    global calls
    calls += 1
    if calls == fatal_call:
        os.kill(os.getpid(), signal.SIGKILL)


worker.Worker.call = lambda _, function, *args: function(*args)
worker.Worker.start = lambda *_: None
report.write_report = lambda _: None
torch.nn.modules.module.register_module_forward_pre_hook(count_calls)
calls, fatal_call = 0, None
run("alone")

for number, percent in enumerate(random.Random(0).sample(range(1, 60), KILLS)):
    if not (child := os.fork()):
        calls, fatal_call = 0, calls * percent // 100
        run("killed")
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL:
        Path(f"after_kill_{number}").write_bytes(Path("killed", "records.jsonl").read_bytes())
run("killed")
