"""The one interface behind rules, pruning and baselines."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple

from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks.workload import Workload


class Demands(NamedTuple):
    """What scheduling needs to know. The treatment itself may be a plug-in's, and stays away."""

    timings: int = 1  # models that are timed against dense
    # If it goes on from the trained dense weights: for how many epochs. Such a cell trains its
    # own dense baseline, and is not split between workers.
    further_epochs: int | None = None
    any_module: bool = False  # whether a glob of layers matches more than Linear and convolutions

    @property
    def continues_dense(self) -> bool:
        return self.further_epochs is not None


class Treatment(ABC):
    @abstractmethod
    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        """Check, then measure what is right. Gives the record as it stands after each stage."""

    def unchecked_stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        """Without the check, where that can be left out."""
        return self.stages(record, workload, measures, known)

    @property
    def demands(self) -> Demands:
        return Demands()
