"""A task's three Datasets: reading them alike in every process, and their digests."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from regrad_bench.core.hashing import of_tensor, of_values
from regrad_bench.data.splits import SPLIT_OF_WORD
from regrad_bench.plugins.loading import threads_kept
from regrad_bench.plugins.seeding import (
    RandomSource,
    generators_in,
    reseed,
    seed_python_and_numpy,
    seeded,
)
from regrad_bench.tasks.structures import leaves
from regrad_bench.tasks.user.methods import CheckedTask, described

# Each cell digests the data anew, so of a larger split it reads evenly spaced examples.
MOST_DIGESTED = 50_000
MOST_DIGESTED_BYTES = 2**28
FEWEST_DIGESTED = 16


@dataclass(frozen=True, eq=False)
class TaskSplit:
    task: CheckedTask
    name: str
    dataset: Any
    count: int
    generators: Sequence[RandomSource]  # that the user's objects hold

    def __len__(self) -> int:
        return self.count

    def collated(self, indices: Iterable[int], seed: int) -> Any:
        """Random transforms depend on the seed alone, and shift no other draw."""
        with self._seeded(seed):
            return self._collated(indices)

    def reseed(self, seed: int) -> None:
        """Every generator that the task may draw from, but torch's global one."""
        reseed(self.generators, seed)
        seed_python_and_numpy(seed)

    def digest(self) -> str:
        """Of what the examples collate to, which covers a `collate` that decodes or tokenizes."""
        first, again = (self._leaves_of_first() for _ in range(2))
        if _digest(first) != _digest(again):
            raise self.task.mistake(
                "data",
                f"gives a {self.name} split whose first example differs between two readings "
                "with one seed, so the rule and its dense baseline would get different batches. "
                "Draw from the global generators, or from one that the Dataset holds.",
            )
        fitting = max(FEWEST_DIGESTED, MOST_DIGESTED_BYTES // (1 + sum(map(_size, first))))
        indices = np.linspace(0, self.count - 1, min(self.count, fitting, MOST_DIGESTED)).round()
        with self._seeded(0):
            return of_values([self.count, *(_digest(self._leaves(int(i))) for i in indices)])

    def _leaves_of_first(self) -> list[Any]:
        with self._seeded(0):
            return self._leaves(0)

    def _leaves(self, index: int) -> list[Any]:
        batch = self._collated([index])
        with self.task.running("data", " to give examples that can be copied"):
            return list(leaves(batch))

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        reseed(self.generators, seed)
        with seeded(seed):
            yield

    def _collated(self, indices: Iterable[int]) -> Any:
        examples = []
        for index in indices:
            with self.task.running("data", f" at example {index} of the {self.name} split"):
                examples.append(self.dataset[index])
        if self.task.defines("collate"):
            blame = self.task.running("collate")
        else:
            blame = self.task.running("data", " to give examples that stack; define `collate`")
        with blame:
            return self.task.task.collate(examples)


class TaskSplits(NamedTuple):
    train: TaskSplit
    validation: TaskSplit
    test: TaskSplit


def load_splits(task: CheckedTask) -> TaskSplits:
    with seeded(0), threads_kept(), task.running("data"):
        given = task.task.data()
        if isinstance(given, Mapping):
            by_name = {SPLIT_OF_WORD.get(str(key).lower()): each for key, each in given.items()}
            if not set(TaskSplits._fields) <= set(by_name):
                raise task.mistake(
                    "data", f"gives the splits {list(given)}, not train, validation and test."
                )
            given = [by_name[name] for name in TaskSplits._fields]
        is_list = isinstance(given, tuple | list)
        if not is_list or len(given) != len(TaskSplits._fields):
            got = f"{len(given)} values" if is_list else described(given)
            raise task.mistake("data", f"gives {got}, not the train, validation and test Datasets.")
        return TaskSplits(*map(_split, [task] * len(given), TaskSplits._fields, given))


def _split(task: CheckedTask, name: str, dataset: object) -> TaskSplit:
    if isinstance(dataset, DataLoader):
        raise task.mistake(
            "data", f"gives a DataLoader as the {name} split. Return its .dataset instead."
        )
    indexable = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset | str)
    if not (indexable and isinstance(dataset, Sized)):
        raise task.mistake(
            "data",
            f"gives {described(dataset)} as the {name} split, which needs a Dataset with "
            "__len__ and __getitem__.",
        )
    if not len(dataset):
        raise task.mistake("data", f"gives an empty {name} split.")
    own_globals = vars(sys.modules[type(task.task).__module__])
    named = [value for key, value in own_globals.items() if not key.startswith("__")]
    return TaskSplit(task, name, dataset, len(dataset), generators_in(*named, task.task, dataset))


def _size(leaf: object) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    if isinstance(leaf, np.ndarray):
        return leaf.nbytes
    return len(leaf) if isinstance(leaf, str | bytes) else 8


def _digest(parts: Iterable[Any]) -> str:
    def plain(leaf: Any) -> object:
        if isinstance(leaf, np.ndarray):
            return leaf.shape, leaf.dtype.str, sha256(leaf.tobytes()).digest()
        return of_tensor(leaf) if isinstance(leaf, Tensor) else leaf

    return of_values(map(plain, parts))
