"""Whether a Slurm job may still give a result.

submitit takes a suspended, resizing or configuring job for finished, and waits for ever for one
that was preempted or that `sacct` does not know. So its view is not used.
"""

import os
import subprocess
from collections.abc import Collection
from time import monotonic

# Every other state, including any that a later Slurm adds, is that of a job that may yet run.
_FINAL = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)
_GONE, _UNKNOWN = "no longer in the queue", "unknown to Slurm"

ASK_SECONDS = 15  # between questions, to spare the controller
SETTLE_SECONDS = 30  # for a requeue to show, or a result to cross the network
UNKNOWN_SECONDS = 1800  # for a controller to come back
_ANSWER_SECONDS = 120


class Queue:
    def __init__(self) -> None:
        self._asked = -float("inf")
        self._since: dict[tuple[str, str], float] = {}  # by job and state

    def lost(self, jobs: Collection[str]) -> dict[str, str]:
        """The states of those jobs that have ended and stayed so, or are unknown for too long."""
        if not jobs or monotonic() - self._asked < ASK_SECONDS:
            return {}
        states = _states(jobs)
        self._asked = now = monotonic()
        self._since = {each: self._since.get(each, now) for each in states.items()}
        return {
            job: state
            for (job, state), since in self._since.items()
            if state in (*_FINAL, _GONE, _UNKNOWN)
            and now - since >= (UNKNOWN_SECONDS if state == _UNKNOWN else SETTLE_SECONDS)
        }


def _states(jobs: Collection[str]) -> dict[str, str]:
    """The controller knows best, but soon forgets an ended job. Not every site keeps accounts."""
    queued = _ask("squeue", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T")
    states = queued or {}
    if missing := [word for job in jobs if job not in states for word in ("-j", job)]:
        accounts = _ask("sacct", "--parsable2", "--format=JobID,State", *missing) or {}
        # Accounts can have a job as running that the controller has long dropped.
        states |= {job: s for job, s in accounts.items() if queued is None or s in _FINAL}
    return {job: states.get(job, _UNKNOWN if queued is None else _GONE) for job in jobs}


def _ask(*command: str) -> dict[str, str] | None:
    """States by job; None if there is no answer."""
    # A user's defaults for squeue, such as a partition, would hide jobs.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        table = subprocess.check_output(
            command, text=True, env=variables, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.split("|") for line in table.splitlines() if "|" in line]
    return {job: state.partition(" ")[0] for job, state, *_ in rows}  # as in `CANCELLED by 1000`
