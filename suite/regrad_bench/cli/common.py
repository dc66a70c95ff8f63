"""What the subcommands share."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from regrad_bench.config.options import MAX_THREADS, Options, flag_name
from regrad_bench.config.settings import Block, Declaration
from regrad_bench.errors import UserError
from regrad_bench.records import Record

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

# A job is one process that submitit must find the files of, and a timed one has its node alone.
_OWN_SBATCH_OPTIONS = (
    *("array", "nodes", "ntasks", "ntasks-per-node", "wrap", "signal"),
    *("output", "error", "chdir", "oversubscribe", "wait"),
)


def setting_flag(key: str, declared: Declaration) -> Callable[[Any], Any]:
    """The flag for a grid key. It has no default of its own, which would override a grid's."""
    if declared.switch:
        return click.option(flag_name(key), is_flag=True, default=None, help=declared.help)
    text, brace, default = str(declared.help).partition("  [default: ")
    if values := ",".join(str(value) for value in getattr(Block, key, ()) if value):
        brace, default = "  [default: ", f"{values}]"
    return click.option(
        flag_name(key),
        metavar=declared.metavar,
        help=f"{text}{' Repeatable.' * declared.repeatable}{brace}{default}",
        type=None if declared.commas else declared.type,
        multiple=declared.repeatable,
    )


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

    for each in reversed(fields(Options)):
        with_options = click.option(flag_name(each.name), **each.metadata["option"])(with_options)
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
            raise UserError(
                f"--slurm cpus-per-task takes a number of cores, 1 to {MAX_THREADS}, not {value!r}."
            )
        if key == "time":
            from regrad_bench.execution.pools.sbatch import minutes_of  # only this needs submitit

            minutes_of(value or "")
        options[key] = value or True
    return options


def command_line(command: str, grid: str | None, flags: Mapping[str, Any]) -> str:
    words = ["regrad", command, *([grid] if grid else [])]
    for key, values in flags.items():
        for value in values if isinstance(values, tuple) else [values]:
            if isinstance(value, bool):
                words += [flag_name(key)] * value
            elif value is not None:
                words += [flag_name(key), str(value)]
    return shlex.join(words)


def exit_on_failure(records: list[Record]) -> None:
    if any(record.status in ("wrong", "error") for record in records):
        sys.exit(FAILED)
