"""Keeping a check's allocations out of the heap that timed steps use.

A check in float64 grows the heap, and leaves small blocks at its top. glibc can then give nothing
back, so later steps would take none of the page faults that a training takes, and a fast rule
would look about a tenth faster than it is. Another thread allocates from another arena.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import torch

T = TypeVar("T")


def on_another_heap(device: str, work: Callable[[], T]) -> T:
    if torch.device(device).type != "cpu":
        return work()
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,)) as thread:
        return thread.submit(copy_context().run, work).result()
