"""A task before it is loaded: what planning, resuming and the workers' caller know of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import nn

from regrad_bench.records import Cell, Digests
from regrad_bench.tasks.optimizers import ADAMW_RATE
from regrad_bench.tasks.workload import Workload

Tried = Callable[[Callable[[str], str | None], Callable[[str], Any], str], Any]
"""`tried(plugin_of, function, text)` is `function(text)`, run once, and in a worker if
`plugin_of(text)` names a plug-in."""

SUBSETS = ("per_class", "validation_per_class", "test_per_class")


@dataclass(frozen=True)
class TaskSpec(ABC):
    """It travels to a worker, so it holds names and paths, and none of a plug-in's objects."""

    measures: ClassVar[tuple[str, ...]]  # that can be asked of it
    has_layout: ClassVar[bool] = True  # whether a memory layout is chosen for it
    takes_steps: ClassVar[bool] = True  # of an optimizer, which show that it does not hang
    # Settings that would have no effect, and why they are refused; that may name one, as {task}.
    not_taken: ClassVar[tuple[str, ...]] = ()
    why_not_taken: ClassVar[str] = ""

    model: str  # with its paths; the cell holds only a label
    source: str  # the data's name or path, likewise

    @classmethod
    def defaults(cls, choice: Mapping[str, Any], tried: Tried) -> dict[str, Any]:
        """Values that suit it better than the usual ones, for settings that were not given."""
        return {}

    @classmethod
    def schedule(cls, choice: Mapping[str, Any], tried: Tried) -> dict[str, float]:
        """Likewise for the rates and epochs, once the optimizer and the batch are settled."""
        return {"lr": ADAMW_RATE} if choice["optimizer"] == "adamw" else {}

    @classmethod
    @abstractmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        """Check a cell's settings. Gives the task, and the fields of `Cell` that it decides."""

    @abstractmethod
    def load(self, cell: Cell) -> Workload:
        """In the contiguous layout."""

    @abstractmethod
    def digests(self, cell: Cell, loading: bool) -> Digests:
        """Of its code, data and weights. Unless `loading`, unchanged data is not read."""

    def layer_names_model(self, cell: Cell) -> nn.Module | None:
        """A model to try `--layers` on before the run; None leaves that to the cell."""
        return None

    @property
    def plugin(self) -> str | None:
        """The name of a plug-in that even a dense step runs."""
        return None

    @property
    def is_built_in(self) -> bool:
        """Whether regrad's version alone says what it is."""
        return False

    @property
    def preloads(self) -> bool:
        """Whether to `load` it in the fork server, where the next cell finds what it caches."""
        return False

    def own_epochs(self, measures: Collection[str]) -> int:
        """The passes over the data that `Workload.own_measures` takes for each seed."""
        return 0

    def shown(self, cell: Cell) -> dict[str, object]:
        """Settings of its own, for a dry run's table."""
        return {}
