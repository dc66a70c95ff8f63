"""Garbage collections between steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_collections() -> Iterator[None]:
    """In the block they skip all older objects, of which torch's alone take 0.2 s to go through."""
    gc.collect()  # or earlier models would be frozen too
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
