"""Several runs of one grid as one. Only their spread shows how far a machine drifts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from regrad_bench.compare import noise
from regrad_bench.compare.changes import STATUS_RANK
from regrad_bench.records import RECORDS_FILE, Record, Speed


@dataclass(frozen=True)
class RepeatedSpeed(Speed):
    """Its speed-ups are means over `runs`, with intervals over them."""

    runs: tuple[Speed, ...] = ()


def runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it is no run and holds some."""
    inside = sorted(path.parent for path in folder.glob(f"*/{RECORDS_FILE}"))
    return inside if inside and not (folder / RECORDS_FILE).exists() else [folder]


def pool(runs: Sequence[Sequence[Record]]) -> list[Record]:
    """Each cell with its worst status, and with the speed of every run that timed it."""
    by_cell: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for run in runs:
        seen: Counter[str] = Counter()  # two folders of one name give two cells that look alike
        for record in run:
            seen[cell := repr(record.cell)] += 1
            by_cell[cell, seen[cell]].append(record)
    return [_pool_cell(records) for records in by_cell.values()]


def runs_of(speed: Speed) -> tuple[Speed, ...]:
    return speed.runs if isinstance(speed, RepeatedSpeed) else (speed,)


def _pool_cell(records: Sequence[Record]) -> Record:
    worst = max(records, key=lambda record: STATUS_RANK[record.status])
    if worst.status != "ok":
        return worst
    first = {
        measure: next(filter(None, (getattr(r, measure) for r in records)), getattr(worst, measure))
        for measure in ("memory", "accuracy", "transfer", "pruning")
    }
    pooled = replace(worst, speed=_pool_speed([record.speed for record in records]), **first)
    if not pooled.pruning:
        return pooled
    by_round = zip(*(record.pruning.rounds for record in records if record.pruning), strict=False)
    rounds = (replace(same[0], speed=_pool_speed([r.speed for r in same])) for same in by_round)
    return replace(pooled, pruning=replace(pooled.pruning, rounds=tuple(rounds)))


def _pool_speed(speeds: Sequence[Speed | None]) -> Speed | None:
    runs = tuple(filter(None, speeds))
    if len(runs) < 2:
        return next(iter(runs), None)
    step = noise.mean_over_runs([run.step for run in runs])
    backward = noise.mean_over_runs([run.backward for run in runs])
    return replace(RepeatedSpeed(**vars(runs[0]), runs=runs), step=step, backward=backward)
