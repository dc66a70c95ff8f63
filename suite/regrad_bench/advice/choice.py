"""Which of the measured candidates to recommend."""

from collections.abc import Sequence
from dataclasses import dataclass

from regrad_bench.advice.candidates import DENSE, Candidate

# Between the leaderboard's entries that reach dense accuracy and those that do not: docs/advise.md.
ERROR_LIMIT = 0.3
# What a change must gain to be worth making. A smaller gain may be the noise of a short timing.
LEAST_GAIN = 1.1


@dataclass(frozen=True)
class Outcome:
    """A candidate's figures, or the reason why it has none or cannot be used."""

    candidate: Candidate
    speedup: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    reason: str = ""

    def objection(self, memory: float | None) -> str:
        """Why it is out of the running; empty if it is not."""
        if self.reason:
            return self.reason
        assert self.error is not None and self.peak_bytes is not None
        if self.error > ERROR_LIMIT:
            return "error too large"
        return "does not fit" if memory and self.peak_bytes > memory else ""


def choose(outcomes: Sequence[Outcome], memory: float | None) -> Outcome | None:
    """The fastest without an objection, if it clearly beats what is simpler. None if none fits."""
    allowed = [each for each in outcomes if not each.objection(memory)]
    simplest_first = (
        [each for each in allowed if each.candidate == DENSE],
        [each for each in allowed if not each.candidate.rules],
        allowed,
    )
    chosen = None
    for group in filter(None, simplest_first):
        fastest = max(group, key=_speedup)
        if not chosen or _speedup(fastest) >= LEAST_GAIN * _speedup(chosen):
            chosen = fastest
    return chosen


def _speedup(outcome: Outcome) -> float:
    return outcome.speedup or 0
