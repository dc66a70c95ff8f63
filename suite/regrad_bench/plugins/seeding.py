"""Making users' code draw the same numbers in every process, whichever generator it uses."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

RandomSource = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
_LONGEST_SEARCHED = 1_000  # a longer container holds examples, not transforms


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def random_state_kept(device: torch.device | str = "cpu") -> Iterator[None]:
    """That of the global generators of Python, NumPy, and torch on the CPU and on `device`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kind = torch.device(device).type
    forked = (
        torch.random.fork_rng([])
        if kind == "cpu"
        else torch.random.fork_rng([device], device_type=kind)
    )
    try:
        with forked:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """So that `random_split` and random transforms give every process the same numbers."""
    with random_state_kept():
        seed_python_and_numpy(seed)
        torch.default_generator.manual_seed(seed)
        yield


def generators_in(*roots: object) -> list[RandomSource]:
    """Those that the objects hold, however deep, as a pipeline of transforms may."""
    found, seen = [], {id(torch.default_generator)}
    waiting: list[Any] = list(roots)
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, RandomSource):
            found.append(value)
        elif isinstance(value, dict | list | tuple):
            if len(value) <= _LONGEST_SEARCHED:
                waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            waiting += [value.args, value.keywords]
        elif not isinstance(value, type | ModuleType):
            waiting.append(getattr(value, "__dict__", None))
    return found


def reseed(generators: Sequence[RandomSource], seed: int) -> None:
    """Each gets a stream of its own."""
    seeds = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
    for generator, own in zip(generators, seeds, strict=True):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            kind: Any = type(generator.bit_generator)
            generator.bit_generator.state = kind(own).state
        else:
            generator.seed(own)
