import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from regrad_bench.execution.worker import Limit, Worker, WorkerDied


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        yield worker


def test_each_call_is_a_new_fork_of_one_server_which_ends_on_close(worker):
    assert worker.call(os.getpid) != worker.call(os.getpid)
    server = worker.call(os.getppid)
    assert server == worker.call(os.getppid) != os.getpid()
    worker.close()
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)


def test_a_call_starts_from_the_callers_folder_and_variables(worker, tmp_path, monkeypatch):
    worker.call(exec, "import os; os.chdir('/'); os.environ['LEFT'] = '1'", {})
    assert (worker.call(os.getcwd), worker.call(os.getenv, "LEFT")) == (str(Path.cwd()), None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEFT", "2")
    assert (worker.call(os.getcwd), worker.call(os.getenv, "LEFT")) == (str(tmp_path), "2")


@pytest.mark.parametrize(
    "ending", ["", "os._exit(1)", "time.sleep(60)", "os.kill(os.getppid(), 9); time.sleep(60)"]
)
def test_the_processes_that_a_call_starts_end_with_it(worker, tmp_path, ending):
    os.mkfifo(pipe := tmp_path / "pipe")
    code = f"""
import os, time
held = os.open({str(pipe)!r}, os.O_WRONLY)
os.write(held, b"begun")
if not os.fork():
    time.sleep(60)
    os.write(held, b" and left running")
    os._exit(0)
{ending}"""
    worker.limit = Limit(2, "too slow")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as held:
        with suppress(WorkerDied):
            worker.call(exec, code, {})
        os.set_blocking(held.fileno(), True)
        assert held.read() == b"begun"


def test_what_is_preloaded_lasts_and_its_threads_do_not_hang_a_fork(worker):
    work = "import torch; torch.set_num_threads(2); total = torch.ones(2**20).sum().item()"
    worker.limit = Limit(60, "hung")
    worker.preload = partial(exec, f"{work}; torch.kept = total", {})
    worker.call(abs, 1)
    worker.preload = None
    worker.call(exec, f"{work}; assert total == torch.kept", {})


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_z_stops_a_call_and_the_pause_is_not_counted(tmp_path):
    call = f"import os; print(os.getpid(), flush=True); open({str(tmp_path / 'go')!r}).read()"
    code = "from regrad_bench.execution.worker import *\n"
    code += f"Worker(Limit(3, 'slow')).call(exec, {call!r}, {{}})"
    os.mkfifo(tmp_path / "go")
    line = [sys.executable, "-c", code]
    with subprocess.Popen(line, stdout=subprocess.PIPE, process_group=0) as command:
        status = Path(f"/proc/{int(command.stdout.readline())}/status")
        os.killpg(command.pid, signal.SIGTSTP)
        time.sleep(3.5)
        stopped = "(stopped)" in status.read_text()
        os.killpg(command.pid, signal.SIGCONT)
        os.close(os.open(tmp_path / "go", os.O_WRONLY))
    assert (stopped, command.returncode) == (True, 0)


def test_progress_renews_only_the_limit_that_allows_it(worker):
    code = """
import time, regrad_bench.execution.fork_server as worker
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
    code = f"from regrad_bench.execution.worker import Worker; Worker().call(exec, {busy!r}, {{}})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline()
        parent.kill()
        parent.communicate(timeout=30)  # the pipe ends only when the child is gone too
