"""The fastest of some ten tiles each, for whole channels on an H100 in bfloat16.

They were timed on the layers of `make bench-gpu`. A key is the number of taps that meet one pixel
(9 for a 3×3 filter, 4 with a stride of 2, 1 for a Linear), and the most channels that are kept.
"""

from typing import NamedTuple


class Timed(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    at_once: int  # programs for each multiprocessor; 0: one for each tile
    tail: int = 0  # more columns after n: nine taps are no power of two, but eight and one are


INPUT = {
    (9, 8): Timed(128, 64, 16, 4, 3, 3),
    (9, 16): Timed(64, 128, 16, 4, 3, 2),
    (9, 32): Timed(128, 128, 32, 8, 5, 0),
    (9, 64): Timed(128, 128, 64, 8, 5, 0),
    (4, 16): Timed(64, 128, 16, 4, 3, 4),
    (4, 32): Timed(64, 128, 32, 4, 3, 2),
    (4, 64): Timed(128, 128, 64, 8, 5, 0),
    (1, 512): Timed(128, 128, 64, 8, 5, 0),
}
WEIGHT = {
    (9, 8): Timed(64, 64, 64, 4, 3, 3, 16),
    (9, 16): Timed(128, 128, 64, 8, 4, 1, 16),
    (9, 32): Timed(128, 128, 64, 8, 4, 1, 16),
    (9, 64): Timed(128, 128, 64, 8, 4, 1, 16),
    (4, 16): Timed(128, 64, 64, 4, 4, 2),
    (4, 32): Timed(128, 128, 64, 8, 4, 1),
    (4, 64): Timed(128, 128, 64, 8, 4, 1),
    (1, 512): Timed(128, 128, 64, 8, 3, 2),
}
