"""How a run's cells are carried out, as opposed to what they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from regrad_bench.records import Layout


@dataclass(frozen=True)
class Options:
    threads: int | None = None  # of each worker
    timeout: int | None = None  # seconds for a cell; 0: no limit; None: until it stalls
    layout: Layout | None = None
    workers: int | None = None
    slurm: Mapping[str, str | bool] = field(default_factory=dict)  # sbatch's options
    dry_run: bool = False

    @property
    def fans_out(self) -> bool:
        return bool(self.slurm) or (self.workers or 1) > 1
