"""From differences to verdicts. A change must be both large enough and beyond the noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from scipy.stats import false_discovery_control

from regrad_bench.records import Record

LEVEL = 0.05


class Verdict(StrEnum):
    WORSE = "worse"
    MISSING = "only in A"
    UNCLEAR = "unclear"  # the records cannot tell
    BETTER = "better"
    NEW = "only in B"


@dataclass(frozen=True)
class Change:
    verdict: Verdict
    record: Record
    measure: str
    a: str
    b: str
    remark: str = ""


@dataclass(frozen=True)
class Difference:
    """One measure of one cell in both runs."""

    change: Change  # what to say, if it is real
    large: bool = True  # past the tolerance
    p: float | None = None  # None: noise has no part in it
    family: str = ""  # of the p-values that are corrected together
    doubt: str = ""  # why finding no change would prove little


def judge(differences: Sequence[Difference]) -> list[Change]:
    """The changes among `differences`, and those that could hide one.

    Benjamini and Hochberg's correction holds the chance of any false alarm in a family to `LEVEL`
    however many cells there are, and loses little when many of them change at once.
    """
    families: dict[str, dict[int, float]] = defaultdict(dict)
    for index, each in enumerate(differences):
        if each.p is not None:
            families[each.family][index] = each.p
    corrected: dict[int, float] = {}
    for family in families.values():
        corrected.update(zip(family, false_discovery_control(list(family.values())), strict=True))

    changes = []
    for index, each in enumerate(differences):
        if each.large and corrected.get(index, 0) < LEVEL:
            changes.append(each.change)
        elif each.doubt:
            changes.append(replace(each.change, verdict=Verdict.UNCLEAR, remark=each.doubt))
    return changes
