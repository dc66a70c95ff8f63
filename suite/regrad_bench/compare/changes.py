"""From differences to verdicts. A change must be both large enough and beyond the noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import chain

from regrad_bench.compare.significance import discoveries
from regrad_bench.records import Record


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
    needs_repeats: bool = False


@dataclass(frozen=True)
class Difference:
    """One measure of one cell in both runs."""

    change: Change  # what to say, if it is real
    large: bool = True  # past the tolerance
    p: float | None = None  # None: noise has no part in it
    family: str = ""  # of the p-values that are corrected together
    doubt: str = ""  # why finding no change would prove little


def judge(differences: Sequence[Difference]) -> list[Change]:
    """The changes among `differences`, and those that could hide one."""
    families: dict[str, dict[int, float]] = defaultdict(dict)
    for index, each in enumerate(differences):
        if each.p is not None:
            families[each.family][index] = each.p
    found = discoveries([list(family.values()) for family in families.values()])
    is_real = dict(zip(chain(*families.values()), chain(*found), strict=True))

    changes = []
    for index, each in enumerate(differences):
        if each.large and is_real.get(index, True):
            changes.append(each.change)
        elif each.doubt:
            changes.append(replace(each.change, verdict=Verdict.UNCLEAR, remark=each.doubt))
    return changes
