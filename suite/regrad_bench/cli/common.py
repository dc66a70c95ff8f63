"""What the subcommands share."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any, get_args

import click

from regrad_bench.config.options import Options
from regrad_bench.errors import UserError
from regrad_bench.records import Layout, Record

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

COUNT = click.IntRange(min=1)
MAX_THREADS = MAX_WORKERS = 1024

# A job is one process that submitit must find the files of, and a timed one has its node alone.
_OWN_SBATCH_OPTIONS = (
    *("array", "nodes", "ntasks", "ntasks-per-node", "wrap", "signal"),
    *("output", "error", "chdir", "oversubscribe", "wait"),
)

_OPTIONS = [
    click.option(
        "--threads",
        metavar="N",
        type=click.IntRange(1, MAX_THREADS),
        help="CPU threads of each worker.  [default: torch's, divided among local workers]",
    ),
    click.option(
        "--timeout",
        metavar="SECONDS",
        type=click.IntRange(0, 10**9),
        help="End a cell that takes longer; 0: never.  [default: an hour after its last step]",
    ),
    click.option(
        "--layout",
        type=click.Choice(get_args(Layout)),
        help="Fix the memory layout.  [default: chosen for each model]",
    ),
    click.option(
        "--workers",
        metavar="N",
        type=click.IntRange(1, MAX_WORKERS),
        help="Cells at once; timed cells never share cores.  [default: 1, or 16 on Slurm]",
    ),
    click.option(
        "--slurm",
        metavar="KEY=VALUE",
        multiple=True,
        help="Run on Slurm with this option of sbatch, such as partition=cpu. Repeatable.",
    ),
    click.option(
        "--dry-run", is_flag=True, help="List the cells, estimate the time, write nothing."
    ),
]


def run_options(command: Any) -> Any:
    """Give a command the flags of `Options`. It receives them as one argument, `options`."""

    @wraps(command)
    def with_options(**parameters: Any) -> Any:
        given = {field.name: parameters.pop(field.name) for field in fields(Options)}
        options = Options(slurm=_sbatch_options(given.pop("slurm")), **given)
        if options.slurm and not options.dry_run:
            for program in ("sbatch", "srun", "scancel"):
                if not shutil.which(program):
                    raise UserError(f"--slurm needs Slurm's {program}, which is not on the PATH.")
        from regrad_bench.execution.isolation import plugins_limited  # not for --help

        with plugins_limited(options.timeout):
            return command(options=options, **parameters)

    for option in reversed(_OPTIONS):
        with_options = option(with_options)
    return with_options


def _sbatch_options(texts: Sequence[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in texts:
        if not (found := re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=(.+))?", text)):
            raise UserError(f"--slurm takes a long option of sbatch, as in time=60, not {text!r}.")
        key, value = found[1].replace("_", "-"), found[2]
        if key in _OWN_SBATCH_OPTIONS:
            raise UserError(f"--slurm cannot set {key}: regrad needs it as it is.")
        if key == "cpus-per-task" and value not in map(str, range(1, MAX_THREADS + 1)):
            raise UserError(f"--slurm cpus-per-task takes 1 to {MAX_THREADS} cores, not {value!r}.")
        if key == "time":
            from regrad_bench.execution.pools.sbatch import minutes_of  # only this needs submitit

            minutes_of(value or "")
        options[key] = value or True
    return options


def recorded_options(options: Options) -> dict[str, Any]:
    """Not those of Slurm, which name accounts and folders."""
    return {key: getattr(options, key) for key in ("threads", "timeout", "layout", "workers")}


def command_line(command: str, grid: str | None, flags: Mapping[str, Any]) -> str:
    words = ["regrad", command, *([grid] if grid else [])]
    for key, values in flags.items():
        for value in values if isinstance(values, tuple) else [values]:
            if isinstance(value, bool):
                words += [f"--{key}"] * value
            elif value is not None:
                words += [f"--{key}", str(value)]
    return shlex.join(words)


def exit_on_failure(records: list[Record]) -> None:
    if any(record.status in ("wrong", "error") for record in records):
        sys.exit(FAILED)
