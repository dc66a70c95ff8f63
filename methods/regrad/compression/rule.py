"""Store the activations that backward needs in a few bits each, or only the largest."""

from dataclasses import dataclass
from numbers import Integral

from regrad.compression.codecs import Codec, Pruned, Quantized
from regrad.rules.base import Rule, check_fraction

BITS = (8, 4, 2)


@dataclass(frozen=True)
class CompressSaved(Rule):
    """Round saved activations at random to `bits`, or keep the largest fraction `keep`.

    With neither, only the savings that lose nothing apply. The forward output is exact.
    """

    bits: int | None = None
    keep: float | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.keep is not None:
            raise ValueError("give bits or keep, not both")
        if self.keep is not None:
            check_fraction("keep", self.keep, zero=False)
        if self.bits is not None and not (isinstance(self.bits, Integral) and self.bits in BITS):
            raise ValueError(f"bits must be 8, 4 or 2, not {self.bits!r}")

    @property
    def codec(self) -> Codec | None:
        if self.bits is not None:
            return Quantized(int(self.bits))
        return None if self.keep is None or self.keep == 1 else Pruned(float(self.keep))
