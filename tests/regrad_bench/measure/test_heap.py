"""A cell's check leaves the heap of its timed steps as it was."""

import platform
import subprocess
import sys
import threading

import pytest
import torch

import regrad
from regrad_bench.execution.cell import run_cell
from regrad_bench.measure.trainings import Trainings

# In a new process, since an allocation that fails moves its thread to another arena for good.
IN_MAIN_HEAP = """
import torch
from regrad_bench.measure.heap import on_another_heap

def blocks():
    return [torch.empty(8192) for _ in range(100)]

for tensors in blocks(), on_another_heap("cpu", blocks):
    spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
    print(sum(int(a, 16) <= x.data_ptr() < int(b, 16) for x in tensors for a, b in spans))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="looks at glibc's heap")
def test_what_the_work_keeps_lies_outside_the_main_heap():
    output = subprocess.check_output([sys.executable, "-c", IN_MAIN_HEAP])
    assert output.split() == [b"100", b"0"]


def test_a_rule_is_checked_there_with_the_runs_threads(make_jobs, environment, monkeypatch):
    seen, verify = [], regrad.verify

    def watched(*args):
        seen.append((threading.current_thread(), torch.get_num_threads()))
        return verify(*args)

    monkeypatch.setattr(regrad, "verify", watched)
    (job,) = make_jobs(measure="memory")
    assert run_cell(job, None, Trainings(), environment).status == "ok"
    ((thread, threads),) = seen
    assert (thread is threading.current_thread(), threads) == (False, environment.threads)
