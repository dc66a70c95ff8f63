"""Slurm's job states and time formats, as its manual gives them."""

import pytest

from regrad_bench.errors import UserError
from regrad_bench.execution.pools import slurm_queue
from regrad_bench.execution.pools.sbatch import minutes_of

LIVE = "CONFIGURING COMPLETING PENDING REQUEUED REQUEUE_HOLD RESIZING RUNNING STOPPED SUSPENDED"
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"


@pytest.fixture
def lost(monkeypatch):
    """Whether job 1 is lost at a time, with these answers. None is no answer, and "" no row."""
    queue = slurm_queue.Queue()

    def lost(seconds, squeue, sacct=None):
        states = {"squeue": squeue, "sacct": sacct}
        rows = {name: {"1": s} if s else {} for name, s in states.items() if s is not None}
        monkeypatch.setattr(slurm_queue, "monotonic", lambda: seconds)
        monkeypatch.setattr(slurm_queue, "_ask", lambda program, *_: rows.get(program))
        return queue.lost(["1"]).get("1")

    return lost


@pytest.mark.parametrize("state", LIVE.split())
def test_a_job_that_may_yet_run_is_never_lost(lost, state):
    assert not any([lost(0, state), lost(1e6, state, "PREEMPTED"), lost(2e6, None, state)])


@pytest.mark.parametrize("state", ENDED.split())
def test_an_ended_job_is_lost_unless_it_is_requeued(lost, state):
    assert not any([lost(0, state), lost(60, "PENDING"), lost(120, state)])
    assert lost(180, "", state) == state


@pytest.mark.parametrize("sacct", [None, "", "RUNNING"])
def test_a_job_that_has_left_the_queue_is_lost_whatever_the_accounts_say(lost, sacct):
    assert [lost(0, "", sacct), lost(60, "", sacct)] == [None, "no longer in the queue"]


def test_a_silent_controller_is_waited_for_but_not_for_ever(lost):
    assert [lost(seconds, None) for seconds in (0, 600, 3600)] == [None, None, "unknown to Slurm"]


def test_every_form_of_a_time_limit():
    forms = {"90": 90, "1:30": 2, "2:30:00": 150, "1-12": 2160, "1-0:30": 1470, "0-0:0:1": 1}
    forms |= {"0": None, "UNLIMITED": None, "infinite": None}
    assert {text: minutes_of(text) for text in forms} == forms
    for text in ("", "1h", "1.5", "1:2:3:4", "9" * 5000):
        with pytest.raises(UserError, match="minutes"):
            minutes_of(text)
