"""Workers on a Slurm cluster: one job for each task."""

import math
import signal
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from regrad_bench.errors import UserError
from regrad_bench.fanout.pool import Pool
from regrad_bench.fanout.supervisor import supervise
from regrad_bench.options import Options
from regrad_bench.worker import Limit

DEFAULT_WORKERS = 16
_FATAL = (signal.SIGTERM, signal.SIGHUP)
_DEFAULT_MINUTES = 24 * 60
_SPARE_MINUTES = 10  # beyond --timeout, so that it is not Slurm that ends the cell


class SlurmPool(Pool):
    poll_seconds = 1.0  # for files; submitit asks sacct far less often

    def __init__(self, options: Options, threads: int, folder: Path) -> None:
        super().__init__(options.workers or DEFAULT_WORKERS)
        timeout = options.timeout
        self._sbatch: dict[str, Any] = {
            "job_name": "regrad",
            "cpus_per_task": threads,
            "time": math.ceil(timeout / 60) + _SPARE_MINUTES if timeout else _DEFAULT_MINUTES,
            **{key.replace("-", "_"): value for key, value in options.slurm.items()},
        }
        self._executor = submitit.SlurmExecutor(folder)
        # `kill` and a lost terminal act as Ctrl-C does, or jobs would run on for nobody.
        self._caught = [each for each in _FATAL if signal.getsignal(each) == signal.SIG_DFL]
        for each in self._caught:
            signal.signal(each, signal.default_int_handler)

    def close(self) -> None:
        for each in self._caught:
            signal.signal(each, signal.SIG_DFL)
        for job in self._running:
            job.cancel(check=False)

    def _submit(self, call: bytes, limit: Limit | None, timed: bool) -> submitit.Job[Any]:
        sbatch = self._sbatch | ({"exclusive": True} if timed else {})
        self._executor.update_parameters(
            additional_parameters=sbatch,
            wckey=None,  # submitit's own is refused by clusters that check them
            srun_args=[f"--cpus-per-task={sbatch['cpus_per_task']}"],  # not always inherited
        )
        try:
            return self._executor.submit(supervise, call, limit)
        except (FailedJobError, FailedSubmissionError) as error:
            raise UserError(f"Slurm refused a job: {error}") from error
