"""Kernels that pack and unpack a flat tensor: `stock`, `cpu` and `cuda`, which share one format.

Codes: each GROUP values fill W = GROUP * bits / 32 words of 32 bits. Word j holds values j, j + W,
j + 2W and so on from its lowest bits up, so that vectors of any width pack with shifts alone.

Ranges: one word a group, with `low` in its upper half and `step` in its lower, both as bfloat16
and rounded outwards. A value decodes to low + code * step.

By columns: the values are a matrix, and a group is ROWS rows of one column. The codes and the
ranges are matrices as wide as it. A word holds `fields(bits)` rows, from its lowest bits up.

Bitmaps: bit j of word i stands for value 32 * i + j.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

GROUP = 256
ROWS = 120
FLAT_BITS, COLUMN_BITS = (2, 4, 8), (2, 4, 5, 6, 8)
SHORTEST_RUN = 16  # of an `Affine`, beside groups that are runs

# Value i is rounded up or down by a hash of (i, seed, its bits as float32), which no split into
# threads can change. With the bits in it, tensors that share a seed still round independently.
# h = i * GOLDEN + seed + bits, then h = (h ^ h >> shift) * factor in each round; its top 16 bits.
GOLDEN = 0x9E3779B1
ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


class Affine(NamedTuple):
    """Value i takes entry i // run of both, which repeat. By columns, each is one row."""

    scale: Tensor
    shift: Tensor
    run: int = 1


class Finish(NamedTuple):
    """What decoding does in the same pass: value * scale + shift + addend * gain, where marked."""

    affine: Affine | None = None
    addend: Tensor | None = None  # it may be the output
    gain: Tensor | None = None  # shaped as the scale
    bitmap: Tensor | None = None


PLAIN = Finish()


class Kernels(Protocol):
    """Every tensor is contiguous and not empty, and all but a scale, shift or gain are flat."""

    def quantize(
        self, values: Tensor, bits: int, seed: int, affine: Affine | None = None
    ) -> tuple[Tensor, Tensor]:
        """The codes and each group's range, of the values or of (values - shift) * scale.

        A group with NaN or inf decodes to NaN.
        """

    def dequantize(
        self, codes: Tensor, ranges: Tensor, bits: int, out: Tensor, finish: Finish = PLAIN
    ) -> None: ...

    def quantize_columns(
        self, values: Tensor, width: int, bits: int, seed: int, affine: Affine | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `quantize`, for rows of `width` values."""

    def dequantize_columns(
        self,
        codes: Tensor,
        ranges: Tensor,
        width: int,
        bits: int,
        out: Tensor,
        finish: Finish = PLAIN,
    ) -> None: ...

    def mark(self, values: Tensor, low: float, high: float) -> Tensor:
        """The bitmap of `not (value <= low or value >= high)`, so NaN is no bound."""

    def select(self, bitmap: Tensor, values: Tensor, out: Tensor) -> None:
        """The marked values, and zero elsewhere. `out` may be `values`."""

    def prune(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The bitmap and the list of the values that are as large as the k-th largest, and not 0.

        NaN counts as inf.
        """

    def restore(self, bitmap: Tensor, kept: Tensor, out: Tensor) -> None: ...

    def prepare(self, fresh: Tensor) -> None:
        """Called on a new tensor, of any shape and dtype, that is about to be filled."""


def groups(count: int) -> int:
    return -(-count // GROUP)


def fields(bits: int) -> int:
    """How many codes of a column share a word. It divides ROWS."""
    return min(32 // bits, 15)


def column_sizes(count: int, width: int, bits: int) -> tuple[int, int]:
    """The lengths of the codes and of the ranges."""
    if bits not in COLUMN_BITS or width < 1 or count % width:
        raise ValueError(f"cannot pack {count} values in rows of {width}, at {bits} bits")
    rows = count // width
    return -(-rows // fields(bits)) * width, -(-rows // ROWS) * width


def words(count: int) -> int:
    """The length of a bitmap."""
    return -(-count // 32)
