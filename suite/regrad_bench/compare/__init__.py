"""What changed between two runs, beyond the noise. It reads records alone, and needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from regrad_bench.compare.changes import Change, Verdict, judge
from regrad_bench.compare.differences import differences
from regrad_bench.compare.machines import machine_warnings
from regrad_bench.compare.matching import match_cells
from regrad_bench.errors import UserError
from regrad_bench.records import Record

__all__ = ["Change", "Comparison", "Verdict", "compare_runs"]


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]  # the worst first
    cells: int  # that both runs have
    warnings: list[str]

    def count(self, *verdicts: Verdict) -> int:
        return sum(change.verdict in verdicts for change in self.changes)


def compare_runs(a: Sequence[Record], b: Sequence[Record], tolerance: float) -> Comparison:
    """From `a` to `b`. `tolerance` is the fraction by which a step's time or memory may move."""
    pairs, only_a, only_b = match_cells(a, b)
    if not pairs:  # CI must not pass for having compared nothing
        raise UserError(
            f"The runs have no cell in common: A has {len(a)} and B has {len(b)}. Cells match by "
            "every setting but the seeds: task, model, data, rule, method, batch, recipe and more."
        )
    changes = judge([each for pair in pairs for each in differences(*pair, tolerance)])
    changes += [Change(Verdict.MISSING, record, "cell", record.status, "") for record in only_a]
    changes += [Change(Verdict.NEW, record, "cell", "", record.status) for record in only_b]
    changes.sort(key=lambda change: list(Verdict).index(change.verdict))
    return Comparison(changes, len(pairs), machine_warnings(pairs))
