"""Workers on a Slurm cluster: one job for each call."""

import math
import os
import signal
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from regrad_bench.config.options import Options
from regrad_bench.errors import UserError
from regrad_bench.execution.pools.pool import Pool, death_of, outcome_of
from regrad_bench.execution.pools.sbatch import minutes_of, variables_for_sbatch
from regrad_bench.execution.pools.slurm_queue import Queue
from regrad_bench.execution.pools.supervisor import supervise_on_slurm
from regrad_bench.execution.worker import Limit

DEFAULT_WORKERS = 16
_FATAL = (signal.SIGTERM, signal.SIGHUP)
_DEFAULT_MINUTES = 24 * 60
_ENDLESS_MINUTES = 10**7
_SPARE_MINUTES = 10  # beyond --timeout, so that it is not Slurm that ends the cell


class SlurmPool(Pool):
    poll_seconds = 1.0  # for files; Slurm is asked far less often

    def __init__(self, options: Options, threads: int, folder: Path) -> None:
        super().__init__(options.workers or DEFAULT_WORKERS)
        given = {key.replace("-", "_"): value for key, value in options.slurm.items()}
        self._given, timeout = [*given, "cpus_per_task"], options.timeout
        usual = math.ceil(timeout / 60) + _SPARE_MINUTES if timeout else _DEFAULT_MINUTES
        minutes = minutes_of(str(given.get("time") or os.getenv("SBATCH_TIMELIMIT") or usual))
        self._sbatch: dict[str, Any] = {
            "job_name": "regrad",
            "cpus_per_task": threads,
            **given,
            "time": minutes or "UNLIMITED",
        }
        self._executor = submitit.SlurmExecutor(folder)
        # By this, submitit tells a preemption, which it requeues, from the end of the job's time.
        self._executor.update_parameters(time=minutes or _ENDLESS_MINUTES)
        self._folder, self._queue = folder, Queue()
        # `kill` and a lost terminal act as Ctrl-C does, or jobs would run on for nobody.
        self._caught = [each for each in _FATAL if signal.getsignal(each) == signal.SIG_DFL]
        for each in self._caught:
            signal.signal(each, signal.default_int_handler)

    def close(self) -> None:
        for each in self._caught:
            signal.signal(each, signal.SIG_DFL)
        for job in self._running:
            job.cancel(check=False)

    def _ended(self) -> list[tuple[submitit.Job[Any], Any]]:
        lost = self._queue.lost([job.job_id for job in self._running])
        self._folder.chmod(self._folder.stat().st_mode)  # or NFS may hide new files for a while
        ended = []
        for job in self._running:
            if job.paths.result_pickle.exists():
                ended.append((job, outcome_of(job)))
            elif job.job_id in lost:
                job.cancel(check=False)  # should it come back, nobody would wait for it
                ended.append((job, death_of(job, lost[job.job_id])))
        return ended

    def _submit(self, call: bytes, limit: Limit | None, timed: bool) -> submitit.Job[Any]:
        sbatch = self._sbatch | ({"exclusive": True} if timed else {})
        self._executor.update_parameters(
            additional_parameters=sbatch,
            wckey=None,  # submitit's own is refused by clusters that check them
            srun_args=[f"--cpus-per-task={sbatch['cpus_per_task']}"],  # not always inherited
        )
        try:
            with variables_for_sbatch(self._given):
                return self._executor.submit(supervise_on_slurm, call, limit)
        except (FailedJobError, FailedSubmissionError) as error:
            raise UserError(f"Slurm refused a job: {error}") from error
