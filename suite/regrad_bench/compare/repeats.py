"""Several runs of one grid as one. Only their spread shows how far a machine drifts."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from regrad_bench.compare.matching import cell_key
from regrad_bench.compare.significance import mean_of
from regrad_bench.records import RECORDS_FILE, Record, Speed, Speedup

Runs = Sequence[Sequence[Record]]


@dataclass(frozen=True)
class RepeatedSpeed(Speed):
    """Its speed-ups are means over `runs`, with intervals over them."""

    runs: tuple[Speed, ...] = ()


def runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it is no run and holds some."""
    inside = sorted(path.parent for path in folder.glob(f"*/{RECORDS_FILE}"))
    return inside if inside and not (folder / RECORDS_FILE).exists() else [folder]


def pool(runs: Runs) -> list[Record]:
    """Each cell's fullest record, with the speed of every run that timed it."""
    return [_pool_cell(records) for records in _by_cell(runs)]


def doubts(runs: Runs) -> Iterator[str]:
    """What `pool` passes over."""
    cells = _by_cell(runs)
    if flaky := sum({"ok", "error"} <= {record.status for record in cell} for cell in cells):
        yield f"{flaky} of {len(cells)} cells ended in an error in some runs, which are left out"
    for name in ("commit", "cpu", "gpu", "threads"):
        if any(len({getattr(record.environment, name) for record in cell}) > 1 for cell in cells):
            yield f"the runs differ in {name}, which counts as noise"


def runs_of(speed: Speed) -> tuple[Speed, ...]:
    return speed.runs if isinstance(speed, RepeatedSpeed) else (speed,)


def log_speedups(speed: Speed, part: str) -> list[float]:
    """Each run's, of the "step" or of "backward"."""
    return [math.log(getattr(run, part).median) for run in runs_of(speed)]


def _by_cell(runs: Runs) -> list[list[Record]]:
    cells: dict[Hashable, list[Record]] = defaultdict(list)
    for run in runs:
        seen: Counter[Hashable] = Counter()  # within a run, cells that look alike stay apart
        for record in run:
            seen[key := cell_key(record)] += 1
            cells[key, seen[key]].append(record)
    return list(cells.values())


def _pool_cell(records: Sequence[Record]) -> Record:
    wrong, ok = ([r for r in records if r.status == status] for status in ("wrong", "ok"))
    if wrong or not ok:
        return (wrong or records)[0]
    fullest = max(ok, key=lambda r: (bool(r.accuracy or r.transfer), bool(r.memory)))
    error = next((record.gradient_error for record in ok if record.gradient_error), None)
    speed = _pool_speed([record.speed for record in ok])
    pooled = replace(fullest, speed=speed, gradient_error=error)
    if not pooled.pruning:
        return pooled
    by_round = zip(*(record.pruning.rounds for record in ok if record.pruning), strict=False)
    rounds = (
        replace(own, speed=_pool_speed([each.speed for each in same]))
        for own, same in zip(pooled.pruning.rounds, by_round, strict=False)
    )
    return replace(pooled, pruning=replace(pooled.pruning, rounds=tuple(rounds)))


def _pool_speed(speeds: Sequence[Speed | None]) -> Speed | None:
    runs = tuple(filter(None, speeds))
    if len(runs) < 2:
        return next(iter(runs), None)
    pooled = RepeatedSpeed(**vars(runs[0]), runs=runs)
    return replace(pooled, step=_mean(pooled, "step"), backward=_mean(pooled, "backward"))


def _mean(speed: Speed, part: str) -> Speedup:
    """The geometric mean over the runs."""
    logs = mean_of(log_speedups(speed, part))
    return Speedup(math.exp(logs.mean), math.exp(logs.low), math.exp(logs.high))
