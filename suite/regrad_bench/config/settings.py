"""Each setting of a cell, declared once: its grid key, its flag, its help and its checks.

A setting reaches the field of `Cell` or `Recipe` that has its name, and `TaskSpec.plan`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, get_args

import click
import msgspec

from regrad_bench.config import choices
from regrad_bench.records import MEASURES, MIN_TRIALS, Launch

if TYPE_CHECKING:
    from regrad_bench.tasks.spec import TaskSpec

Count = Annotated[int, msgspec.Meta(gt=0)]
Trials = Annotated[int, msgspec.Meta(ge=MIN_TRIALS)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=1e30)]  # the upper bound shuts out inf
Decay = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
COUNT, RATE = click.IntRange(min=1), click.FloatRange(min=0, min_open=True)


@dataclass(frozen=True)
class Declaration:
    metavar: str | None = None  # with this and `help`, it is a flag as well as a grid key
    help: str | None = None
    type: click.ParamType | None = None  # of the flag's value, unless that is text
    repeatable: bool = False  # as a flag
    switch: bool = False  # the flag takes no value
    commas: bool = False  # the flag takes a list
    whole: bool = False  # its list goes whole to each cell, and makes no further cells
    path: bool = False  # its text may start with one
    most: int | None = None
    meaning: str = ""  # for the message about `most`, where the name may mislead
    choices: Collection[str] | Callable[[], Collection[str]] | None = None
    check: Callable[[Any], None] | None = None  # of each value; it raises a `UserError`


class _Default(tuple):
    """The values of a setting that was not given."""


def setting(*default: object, **declared: Any) -> Any:
    """A field of a `Block`, with its default values and the fields of `Declaration`."""
    return field(default=_Default(default), metadata={"declaration": Declaration(**declared)})


@dataclass(frozen=True)
class Block:
    """One cell for each combination of values."""

    task: tuple[str | None, ...] = setting(
        None,
        metavar="NAME",
        help="A task from `regrad list`, or mine.py:Class. It brings its model.",
        repeatable=True,
        path=True,
    )
    model: tuple[str | None, ...] = setting(
        None,
        metavar="NAME",
        help="A model from `regrad list`, a pretrained one's name or folder, or mine.py:build.",
        repeatable=True,
        path=True,
    )
    data: tuple[str | None, ...] = setting(
        None,
        metavar="NAME|PATH",
        help="A data set, a folder of one, or mine.py:load.  [default: the shipped one]",
        path=True,
    )
    size: tuple[Count | None, ...] = setting(
        None,
        metavar="PX",
        help="Side of an image.  [default: the data's own]",
        type=COUNT,
        most=8_192,
    )
    rule: tuple[str, ...] = setting(
        "topk:keep=0.05",
        metavar="RULE",
        help="A rule or mine.py:Name, and its settings. a+b is both at once.",
        repeatable=True,
        path=True,
    )
    method: tuple[str, ...] = setting(
        "auto",
        metavar="NAME",
        help="How the rule is computed, or mine.py:Name.",
        repeatable=True,
        path=True,
    )
    layers: tuple[str, ...] = setting(
        metavar="GLOB",
        help="Layers by name, or `conv` or `linear`. Each must match in every model.  "
        "[default: every Linear and convolution but the output layer]",
        repeatable=True,
        whole=True,
    )
    device: tuple[str, ...] = setting(
        "cpu", metavar="DEVICE", help="Such as cpu or cuda.", check=choices.check_device
    )
    dtype: tuple[str, ...] = setting(
        "float32",
        metavar="TYPE",
        help="Of the model and the images.",
        choices=("float32", "float64", "bfloat16", "float16"),
    )
    autocast: tuple[bool, ...] = setting(
        False, help="Run the model under bfloat16 autocast, with the rule and dense.", switch=True
    )
    compile: tuple[bool, ...] = setting(
        False, help="Run the model under torch.compile, with the rule and dense.", switch=True
    )
    batch: tuple[Count, ...] = setting(
        64, metavar="N", help="Batch size.", type=COUNT, repeatable=True, most=10_000_000
    )
    measure: tuple[str, ...] = setting(
        "speed",
        "memory",
        metavar="LIST",
        help="Any of speed, memory, accuracy and gradient_error, joined by commas.",
        commas=True,
        whole=True,
        choices=MEASURES,
    )
    trials: tuple[Trials | None, ...] = setting(
        None,
        metavar="N",
        help=f"Time in exactly N trials.  [default: {MIN_TRIALS}, and more while timing is noisy]",
        type=click.IntRange(min=MIN_TRIALS),
        most=1_000,
    )
    epochs: tuple[Count, ...] = setting(
        3, metavar="N", help="Epochs of training, for accuracy.", type=COUNT, most=100_000
    )
    lr: tuple[Rate, ...] = setting(0.05, metavar="RATE", help="Peak learning rate.", type=RATE)
    seeds: tuple[Count, ...] = setting(
        3,
        metavar="N",
        help="How many seeds to train with.",
        type=COUNT,
        most=1_000,
        meaning="how many to train with, and ",
    )
    optimizer: tuple[str, ...] = setting(
        "sgd",
        metavar="NAME",
        help="sgd in one cycle, adamw with a warm-up and a decay, or adam at a constant rate.",
        choices=choices.optimizers,
    )
    head_lr: tuple[Rate | None, ...] = setting(
        None,
        metavar="RATE",
        help="Peak rate of the output layer.  [default: --lr, or 0.005 in a pretrained model]",
        type=RATE,
    )
    weight_decay: tuple[Decay | None, ...] = setting(
        None,
        metavar="FACTOR",
        help="Weight decay.  [default: 0.0005 for sgd, 0.01 for adamw, 0 for adam]",
        type=click.FloatRange(min=0),
    )
    budgets: tuple[Rate, ...] = setting(
        1,
        metavar="LIST",
        help="Fractions of the steps to train for, such as 0.25,0.5,1, for a time to accuracy.",
        type=RATE,
        commas=True,
        whole=True,
        most=100,
    )
    tune: tuple[Rate, ...] = setting(
        metavar="LIST",
        help="Factors of the rates that each side also tries, such as 0.5,2.",
        type=RATE,
        commas=True,
        whole=True,
        most=1_000,
    )
    per_class: tuple[Count | None, ...] = setting(
        None,
        metavar="N",
        help="Train on the first N images of each class.  [default: all]",
        type=COUNT,
        most=10**8,
    )
    validation_per_class: tuple[Count | None, ...] = setting(None, most=10**8)
    test_per_class: tuple[Count | None, ...] = setting(None, most=10**8)
    test_at: tuple[str, ...] = setting("end", choices=("end", "best"))
    augment: tuple[bool, ...] = setting(False)
    normalise: tuple[bool, ...] = setting(True)
    launch: tuple[str, ...] = setting("eager", choices=get_args(Launch))

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return {each.name: each.metadata["declaration"] for each in fields(cls)}

    def is_given(self, key: str) -> bool:
        return not isinstance(getattr(self, key), _Default)

    def task_kind(self, choice: Mapping[str, Any]) -> "type[TaskSpec]":
        """For one combination of values. A subclass that adds settings may add a kind."""
        from regrad_bench.tasks.catalog import task_kind  # loads torch

        return task_kind(choice)
