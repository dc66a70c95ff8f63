"""Compiling a run's CPU kernels side by side, before any clock runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from regrad.kernels.cpu import library
from regrad.kernels.int8 import cpu as int8
from regrad.kernels.packing import cpu as packing
from regrad_bench.execution.job import Job

_SOURCES = {"int8": int8.MAIN, "compress_saved": packing.MAIN}  # by rule


def build_kernels(jobs: Sequence[Job]) -> None:
    """Into their cache. A build that fails is reported by the cell that needs it."""
    cells = [job.cell for job in jobs if job.cell.device == "cpu"]
    fused = [cell for cell in cells if cell.method in ("auto", "fused_cpu")]
    rules = {part.name for cell in fused for part in cell.rule.summands}
    builds: list[Callable[[], object]] = [library]  # every record names its instruction set
    builds += [partial(library, source) for rule, source in _SOURCES.items() if rule in rules]
    with ThreadPoolExecutor(len(builds)) as pool:
        for build in builds:
            pool.submit(build)
