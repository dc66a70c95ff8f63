"""`regrad advise`."""

import math
from dataclasses import fields, replace
from typing import Any

import click

from regrad_bench.cli.common import command_line, setting_flag
from regrad_bench.config.grid import load_blocks
from regrad_bench.config.options import Options, flag_name
from regrad_bench.config.settings import RATE, Block
from regrad_bench.errors import UserError

_SETTINGS = ("task", "model", "data", "size", "batch", "device", "dtype", "optimizer")
_OPTIONS = ("threads", "timeout")


def _parameters(command: Any) -> Any:
    for each in reversed(fields(Options)):
        if each.name in _OPTIONS:
            command = click.option(flag_name(each.name), **each.metadata["option"])(command)
    for key in reversed(_SETTINGS):
        command = setting_flag(key, replace(Block.declarations()[key], repeatable=False))(command)
    return command


@click.command()
@_parameters
@click.option(
    "--memory",
    metavar="MB",
    type=RATE,
    help="The most that forward and backward may allocate, beyond weights and optimizer state.",
)
def advise(memory: float | None, **flags: Any) -> None:
    """Say what to use on a model, on this machine.

    It times our rules, bfloat16, channels_last and checkpointing, and recommends the fastest whose
    gradient is near the dense one. It writes nothing. From Python, `regrad_bench.advise` takes a
    live model.
    """
    given = {key: value for key, value in flags.items() if value is not None}
    if not given.keys() & {"model", "task"}:
        raise UserError("Name a --model or a --task, such as --model mine.py:build.")
    if memory is not None and math.isnan(memory):
        raise UserError("--memory takes a number of megabytes, not nan.")
    options = Options(**{key: given[key] for key in _OPTIONS if key in given})
    settings = {key: given[key] for key in _SETTINGS if key in given}

    from regrad_bench.advice.jobs import JobScreening
    from regrad_bench.advice.search import MEASURES, search
    from regrad_bench.execution.isolation import plugins_limited
    from regrad_bench.execution.planning import plan_jobs

    with plugins_limited(options.timeout):
        (job,) = plan_jobs(load_blocks(None, settings | {"rule": "dense", "measure": [*MEASURES]}))
        advice = search(JobScreening(job, options), memory and memory * 1e6)
    click.echo(advice)
    table = advice.table
    for rule in table.rule[table.recommended & (table.rule != "dense")]:
        rest = {"layout": "contiguous", "rule": rule, "measure": "speed,memory,accuracy"}
        click.echo(f"\nTo test its accuracy too:\n{command_line('bench', None, given | rest)}")
