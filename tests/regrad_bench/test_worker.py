import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from regrad_bench.worker import Limit, Worker, WorkerDied


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        yield worker


def test_one_child_serves_every_call_and_ends_on_close(worker):
    child = worker.call(os.getpid)
    assert child == worker.call(os.getpid) != os.getpid()
    worker.close()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((signal.raise_signal, signal.SIGKILL), "SIGKILL.*memory"),
        ((signal.raise_signal, signal.SIGTERM), r"SIGTERM\.$"),
        ((os._exit, 3), "code 3"),
    ],
)
def test_a_death_is_explained_and_the_child_replaced(worker, call, cause):
    first = worker.call(os.getpid)
    with pytest.raises(WorkerDied, match=cause):
        worker.call(*call)
    assert worker.call(os.getpid) != first


def test_ctrl_c_is_left_to_the_parent(worker):
    handler = signal.getsignal(signal.SIGINT)
    assert worker.call(signal.raise_signal, signal.SIGINT) is None
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_call_that_hangs_is_ended_and_the_next_one_runs(worker):
    first, worker.limit = worker.call(os.getpid), Limit(0.1, "too slow")
    with pytest.raises(WorkerDied, match="too slow"):
        worker.call(time.sleep, 600)
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
    assert worker.call(abs, -1) == 1


def test_progress_renews_only_the_limit_that_allows_it(worker):
    code = """
import time, regrad_bench.worker as worker
worker._PROGRESS_SECONDS = 0
for _ in range(25):
    time.sleep(0.1)
    worker.report_progress()
"""
    worker.limit = Limit(1.5, "stalled", renewed_by_progress=True)
    worker.call(exec, code, {})
    worker.limit = Limit(0.5, "too slow")
    with pytest.raises(WorkerDied, match="too slow"):
        worker.call(exec, code, {})


def test_a_busy_child_dies_with_its_parent():
    busy = "print(flush=True); import time; time.sleep(60)"
    code = f"from regrad_bench.worker import Worker; Worker().call(exec, {busy!r}, {{}})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline()
        parent.kill()
        parent.communicate(timeout=30)  # the pipe ends only when the child is gone too
