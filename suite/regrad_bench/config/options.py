"""How a run's cells are carried out, as opposed to what they are. Each field is a flag."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import click

from regrad_bench.records import Layout

MAX_THREADS = MAX_WORKERS = 1024


def _flag(*, recorded: bool = True, **option: Any) -> dict[str, Any]:
    """The arguments of `click.option`, and whether the recorded command shows the flag."""
    return {"option": option, "recorded": recorded}


@dataclass(frozen=True)
class Options:
    threads: int | None = field(
        default=None,
        metadata=_flag(
            metavar="N",
            type=click.IntRange(1, MAX_THREADS),
            help="CPU threads of each worker.  [default: torch's, divided among local workers]",
        ),
    )
    timeout: int | None = field(
        default=None,
        metadata=_flag(
            metavar="SECONDS",
            type=click.IntRange(0, 10**9),
            help="End a cell that takes longer; 0: never.  [default: an hour after its last step]",
        ),
    )
    layout: Layout | None = field(
        default=None,
        metadata=_flag(
            type=click.Choice(get_args(Layout)),
            help="Fix the memory layout.  [default: chosen for each model]",
        ),
    )
    workers: int | None = field(
        default=None,
        metadata=_flag(
            metavar="N",
            type=click.IntRange(1, MAX_WORKERS),
            help="Cells at once; timed cells never share cores.  [default: 1, or 16 on Slurm]",
        ),
    )
    slurm: Mapping[str, str | bool] = field(
        default_factory=dict,
        metadata=_flag(
            metavar="KEY=VALUE",
            multiple=True,
            help="Run on Slurm with this option of sbatch, such as partition=cpu. Repeatable.",
            recorded=False,  # they name accounts and folders
        ),
    )
    dry_run: bool = field(
        default=False,
        metadata=_flag(
            is_flag=True, help="List the cells, estimate the time, write nothing.", recorded=False
        ),
    )

    @property
    def fans_out(self) -> bool:
        return bool(self.slurm) or (self.workers or 1) > 1

    @property
    def recorded(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata["recorded"]}


def flag_name(key: str) -> str:
    return f"--{key.replace('_', '-')}"
