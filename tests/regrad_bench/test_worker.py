import os
import signal
from contextlib import closing

import pytest

from regrad_bench.worker import Worker, WorkerDied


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
