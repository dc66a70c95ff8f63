"""What a reproduction is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from regrad_bench.config.settings import Block
from regrad_bench.records import Record

Scale = Literal["quick", "standard", "full"]
Inputs = Mapping[str, str | None]  # a name or a path, for each role such as "mnist"


class ClaimVerdict(StrEnum):
    HOLDS = "holds"
    IN_PART = "holds in part"
    FAILS = "does not hold"
    UNTESTED = "not tested at this scale"


class Finding(NamedTuple):
    ours: str  # our figure, with its spread
    verdict: ClaimVerdict


class Criterion(NamedTuple):
    words: str
    judge: Callable[[Sequence[Record]], Finding]


@dataclass(frozen=True)
class Claim:
    text: str
    published: str  # the paper's figure
    criterion: Criterion


@dataclass(frozen=True)
class Paper:
    name: str
    source: str
    blocks: Callable[[Scale, Inputs], list[Block]]
    claims: tuple[Claim, ...]
    scaled_down: tuple[str, ...]  # changes from the paper that --full undoes
    changes: tuple[str, ...]  # those that stay
    data: Inputs  # the default for each role; None if it cannot be downloaded
    weights: Inputs = field(default_factory=dict)
