"""`--rule dense`: stock autograd, as it is or with any of the baselines."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from regrad_bench.measure.stages import measured
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks import modes
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.baselines import checkpointing, freezing, layout
from regrad_bench.treatments.treatment import Treatment


def baseline(attach: Callable[..., object], default: object = False, *, first: bool = False) -> Any:
    """A setting of `Dense`. A switch calls `attach(model)`, any other `attach(model, value)`.

    One that changes the model goes `first`: before any rule, and before those that wrap it all.
    """
    return field(default=default, metadata={"attach": attach, "first": first})


@dataclass(frozen=True)
class Dense(Treatment):
    autocast: bool = baseline(modes.run_in_bfloat16)
    compile: bool = baseline(modes.compile_model)
    checkpoint: bool = baseline(checkpointing.checkpoint_blocks, first=True)
    freeze: str = baseline(freezing.freeze_parameters, "", first=True)
    selective_checkpoint: bool = baseline(checkpointing.checkpoint_selectively, first=True)
    memory_budget: float = baseline(modes.set_memory_budget, 1.0, first=True)
    channels_last: bool = baseline(layout.to_channels_last, first=True)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(each.default, bool) and not isinstance(value, bool):
                raise TypeError(f"{each.name} must be true or false, not {value!r}")
        if type(self.freeze) not in (str, int):  # 1.10 has been read as 1.1
            raise TypeError("freeze must be a glob of names. For a module such as 1.2, write 1.2.*")
        if self.checkpoint and self.selective_checkpoint:
            raise ValueError("give checkpoint or selective_checkpoint, not both")
        if type(self.memory_budget) not in (int, float) or not 0 <= self.memory_budget <= 1:
            raise ValueError(f"memory_budget must be from 0 to 1, not {self.memory_budget!r}")
        if self.memory_budget < 1 and not self.compile:
            raise ValueError("memory_budget is a setting of the compiler: add compile=true")

    def attach(self, model: nn.Module) -> None:
        self.prepare(model)
        self.wrap(model)

    def prepare(self, model: nn.Module) -> None:
        self._attach(model, first=True)

    def wrap(self, model: nn.Module) -> None:
        self._attach(model, first=False)

    def _attach(self, model: nn.Module, first: bool) -> None:
        for each in (each for each in fields(self) if each.metadata.get("first") == first):
            value = getattr(self, each.name)
            if value != each.default and (attach := each.metadata.get("attach")):
                attach(model, *(() if isinstance(each.default, bool) else (value,)))

    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        """The gradients are torch's own, so there is nothing to check."""
        return measured(record, workload, self.attach, measures, known)
