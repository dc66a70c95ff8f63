"""Real submitit jobs, mostly of calls that need no torch. Slurm is a few shell scripts."""

import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from regrad_bench.config.options import Options
from regrad_bench.errors import UserError
from regrad_bench.execution.calls import Call
from regrad_bench.execution.pools import slurm_queue
from regrad_bench.execution.pools.local import LocalPool
from regrad_bench.execution.pools.slurm import SlurmPool
from regrad_bench.execution.worker import Limit
from regrad_bench.records import read_records

# The job's number is the process's. `partition=none` is refused, and `partition=stuck` never runs.
SLURM = {
    "sbatch": """
        grep -q partition=none "$1" && { echo invalid partition >&2; exit 1; }
        cp "$1" "$LOG/$$.sh"
        env > "$LOG/$$.env"
        echo "${STATE:-RUNNING}" > "$LOG/$$.state"
        if ! grep -q partition=stuck "$1"; then
            (SLURM_JOB_ID=$$ bash "$LOG/$$.sh"; echo COMPLETED > "$LOG/$$.state") &> /dev/null &
        fi
        echo Submitted batch job $$""",
    "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
    "sacct": """
        echo 'JobID|State|NodeList'
        for word; do [ -s "$LOG/$word.state" ] && echo "$word|$(< "$LOG/$word.state")|node"; done
        true""",
    "squeue": "exit 1",
    "scontrol": 'touch "$LOG/$2.$1"',
    "scancel": 'touch "$LOG/$1.cancelled"',
}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The folder in which the scripts note what they were given."""
    folder = tmp_path / "slurm"
    folder.mkdir()
    for name, script in SLURM.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LOG", str(folder))
    monkeypatch.setattr(SlurmPool, "poll_seconds", 0.05)
    monkeypatch.setattr(slurm_queue, "ASK_SECONDS", 0)
    monkeypatch.setattr(slurm_queue, "SETTLE_SECONDS", 0)
    return folder


def call(function, *args, limit=None):
    return Call(None, function, args, limit)


def python(code, limit=None):
    return call(exec, f"import os, pathlib, time\n{code}", {}, limit=limit)


def meeting(mine, theirs):
    """Ends only if the other one runs at the same time."""
    code = f"open({str(mine)!r}, 'w')\nwhile not os.path.exists({str(theirs)!r}): time.sleep(0.05)"
    return python(code, Limit(60, "alone"))


def outcomes(pool, calls, timed=False):
    with closing(pool):
        return [str(outcome) for _, outcome in pool.run(calls, timed=timed)]


def test_local_calls_run_side_by_side_and_fail_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    calls = [
        meeting(tmp_path / "a", tmp_path / "b"),
        meeting(tmp_path / "b", tmp_path / "a"),
        call(time.sleep, 600, limit=Limit(0.1, "hung")),
        call(os.getenv, "CUDA_VISIBLE_DEVICES"),
    ]
    assert sorted(outcomes(LocalPool(2, tmp_path), calls)) == ["3", "None", "None", "hung"]


def test_local_timed_calls_take_turns_on_one_server(tmp_path):
    first, second = outcomes(LocalPool(2, tmp_path), [call(os.getppid)] * 2, timed=True)
    assert first == second != str(os.getpid())


def test_local_calls_end_when_the_command_lets_go(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    calls = [
        python(f"held = open({str(pipe)!r}, 'w'); time.sleep(60); print(file=held, flush=True)"),
        call(abs, 1),
    ]
    with closing(pool := LocalPool(2, tmp_path)):
        next(pool.run(calls, timed=False))
        held = pipe.open()
    with held:
        assert held.read() == ""


@pytest.mark.parametrize("timed", [False, True])
def test_only_a_timed_job_asks_for_a_whole_node(slurm, tmp_path, timed):
    options = Options(timeout=61, slurm={"mem-per-cpu": "2G"})
    assert outcomes(SlurmPool(options, 3, tmp_path), [call(abs, -1)], timed) == ["1"]
    (script,) = [path.read_text().splitlines() for path in slurm.glob("*.sh")]
    assert {"#SBATCH --mem-per-cpu=2G", "#SBATCH --cpus-per-task=3", "#SBATCH --time=12"} < {
        *script
    }
    assert ("#SBATCH --exclusive" in script) == timed


def test_slurms_refusal_is_passed_on(slurm, tmp_path):
    with pytest.raises(UserError, match="invalid partition"):
        outcomes(SlurmPool(Options(slurm={"partition": "none"}), 1, tmp_path), [call(abs, 1)])


def test_a_lost_job_is_a_death_and_the_rest_are_cancelled_on_closing(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("STATE", "NODE_FAIL")
    with closing(SlurmPool(Options(slurm={"partition": "stuck"}), 1, tmp_path)) as pool:
        _, death = next(pool.run([call(abs, 1)] * 2, timed=False))
    assert "NODE_FAIL" in str(death)
    assert len(list(slurm.glob("*.cancelled"))) == 2


@pytest.mark.parametrize("state", ["PREEMPTED", ""])
def test_a_preempted_or_unknown_job_does_not_hang_the_run(slurm, tmp_path, monkeypatch, state):
    monkeypatch.setattr(slurm_queue, "UNKNOWN_SECONDS", 0)
    (slurm / "sacct").write_text(f'#!/bin/bash\n[ "{state}" ] && echo "$4|{state}"')
    pool = SlurmPool(Options(slurm={"partition": "stuck"}), 1, tmp_path)
    (death,) = outcomes(pool, [call(abs, 1)])
    assert (state or "unknown") in death


def test_a_suspended_job_is_waited_for(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("STATE", "SUSPENDED")
    assert outcomes(SlurmPool(Options(), 1, tmp_path), [call(abs, -1)]) == ["1"]


def preempted(signals):
    """Signals the job's process and then itself, as Slurm does to all of a job's processes."""
    return python(
        "import multiprocessing\n"
        f"for number in {list(map(int, signals))}:\n"
        "    os.kill(multiprocessing.parent_process().pid, number)\n"
        "os.kill(os.getpid(), 15)"
    )


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGTERM, signal.SIGUSR2]])
def test_a_preempted_job_leaves_no_result_and_is_requeued_on_its_signal(slurm, tmp_path, signals):
    (death,) = outcomes(SlurmPool(Options(), 1, tmp_path), [preempted(signals)])
    assert "gave no result (COMPLETED)" in death  # the stand-in does not run it again
    assert len(list(slurm.glob("*.requeue"))) == (signal.SIGUSR2 in signals)


def test_a_job_inherits_the_users_variables_but_not_an_outer_jobs(slurm, tmp_path, monkeypatch):
    kept = {"SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "lab", "SBATCH_TIMELIMIT": "1:00:00"}
    outer = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES"]
    dropped = dict.fromkeys([*outer, "SBATCH_PARTITION"], "7")
    for name, text in (kept | dropped).items():
        monkeypatch.setenv(name, text)
    before = dict(os.environ)
    outcomes(SlurmPool(Options(slurm={"partition": "cpu"}), 1, tmp_path), [call(abs, 1)])
    ((seen,), (script,)) = slurm.glob("*.env"), slurm.glob("*.sh")
    lines = os.fsdecode(seen.read_bytes()).splitlines()  # a variable need not be UTF-8
    given = dict(line.partition("=")[::2] for line in lines)
    assert {name: given[name] for name in kept | dropped if name in given} == kept
    assert "#SBATCH --time=60\n" in script.read_text()
    assert os.environ == before


def test_a_cell_on_slurm_records_its_own_machine(
    slurm, regrad_command, stripes, tmp_path, monkeypatch
):
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    monkeypatch.setattr("regrad_bench.execution.environment._cpu_name", lambda: "the login node")
    line = "check --model mlp --method hooks --layout contiguous --slurm account=secret --data"
    run = tmp_path / "run"
    assert regrad_command(line, stripes, "--out", run).exit_code == 0
    (record,) = read_records(run)
    assert record.check and record.environment.cpu not in ("the login node", "unknown")
    assert "secret" not in record.environment.command
    assert not [path for path in run.iterdir() if path.is_dir()]


def test_without_slurm_the_missing_program_is_named(regrad_command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = regrad_command("bench --slurm time=5 --out", tmp_path / "run")
    assert (result.exit_code, "sbatch" in result.output) == (2, True)
    assert not Path(tmp_path, "run").exists()
