"""What the subcommands share."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

import click

from regrad_bench.records import Record

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

COUNT = click.IntRange(min=1)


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
