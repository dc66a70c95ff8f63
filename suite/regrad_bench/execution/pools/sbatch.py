"""What `sbatch` is given: a time limit, and this process's variables."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from submitit.helpers import clean_env

from regrad_bench.errors import UserError

_NO_LIMIT = ("infinite", "unlimited", "-1")
_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_KEPT = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # the user's own, not a job's
_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_VARIABLES = {
    "time": "SBATCH_TIMELIMIT",
    "mem": "SBATCH_MEM_PER_NODE",
}  # the rest follow the option
# These would move the files that submitit reads, or take away its signal.
_NEVER = ("SBATCH_ARRAY_INX", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_SIGNAL", "SBATCH_WAIT")


def minutes_of(time: str) -> int | None:
    """A time in one of Slurm's forms, rounded up as Slurm does. None is no limit."""
    if time.lower() in _NO_LIMIT:
        return None
    if not (found := _TIME.fullmatch(time)):
        raise UserError(f"Slurm's time is minutes, or as in 2:30:00 or 1-12, not {time!r}.")
    days, parts = found[1], [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60) or None


@contextmanager
def variables_for_sbatch(given: Iterable[str]) -> Iterator[None]:
    """Without those of a job that the command runs in, or that would overrule a `given` option."""
    overruling = {_VARIABLES.get(option, f"SBATCH_{option.upper()}") for option in given}
    kept = {
        name: text
        for name, text in os.environ.items()
        if name.startswith(_KEPT) and name not in (*overruling, *_NEVER)
    }
    with clean_env(_GPUS if "SLURM_JOB_ID" in os.environ else ()):
        os.environ.update(kept)
        yield
