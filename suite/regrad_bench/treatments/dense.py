"""`--rule dense`: stock autograd, as it is or with any of the baselines."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from regrad_bench.measure.stages import measured
from regrad_bench.measure.trainings import Trainings
from regrad_bench.records import Record
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.baselines import autocasting, checkpointing, compiling
from regrad_bench.treatments.treatment import Treatment


def baseline(attach: Callable[..., None], default: object = False, *, first: bool = False) -> Any:
    """A setting of `Dense`. A switch calls `attach(model)`, any other `attach(model, value)`.

    One that replaces a `forward` goes `first`, before those that wrap it.
    """
    return field(default=default, metadata={"attach": attach, "first": first})


@dataclass(frozen=True)
class Dense(Treatment):
    autocast: bool = baseline(autocasting.run_in_bfloat16)
    compile: bool = baseline(compiling.compile_model)
    checkpoint: bool = baseline(checkpointing.checkpoint_blocks, first=True)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(each.default, bool) and not isinstance(value, bool):
                raise TypeError(f"{each.name} must be true or false, not {value!r}")

    def attach(self, model: nn.Module) -> None:
        for each in sorted(fields(self), key=lambda each: not each.metadata.get("first")):
            value = getattr(self, each.name)
            if value != each.default and (attach := each.metadata.get("attach")):
                attach(model, *(() if isinstance(each.default, bool) else (value,)))

    def stages(
        self, record: Record, workload: Workload, measures: Collection[str], known: Trainings
    ) -> Iterator[Record]:
        """The gradients are torch's own, so there is nothing to check."""
        return measured(record, workload, self.attach, measures, known)
