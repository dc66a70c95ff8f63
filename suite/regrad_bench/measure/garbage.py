"""Garbage collections between steps."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_collections() -> Iterator[None]:
    """In the block they skip all older objects, of which torch's alone take 0.2 s to go through.

    Inside another such block, or after a caller's own `gc.freeze()`, that freeze stays as it is.
    """
    gc.collect()  # or earlier models would be frozen too
    if _is_frozen():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _is_frozen() -> bool:
    """`gc.get_freeze_count` cannot tell, since Python 3.12 counts its immortal objects there."""
    return not any(each is sys for each in gc.get_objects())
