"""The fields of a record."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, Self

from regrad_bench.errors import UserError

FORMAT_VERSION = 1
NO_METHOD = "stock autograd"
MAX_TEST_SIZE = 50_000_000
MIN_TRIALS = 6  # the fewest that give a 95% interval
# Each is a field of `Record`.
MEASURES = ("speed", "memory", "accuracy", "gradient_error", "transfer")

Status = Literal["ok", "wrong", "unsupported", "error"]
Layout = Literal["contiguous", "channels_last"]
Launch = Literal["eager", "graph"]
Digests = dict[str, dict[str, str]]  # by part, such as "model", and then by file or by content


@dataclass(frozen=True)
class RuleSpec:
    """A rule by its name in `regrad.RULES`, or a baseline, and the settings that were given.

    Of a sum `a+b`, the name is the whole text, and only the `parts` have settings.
    """

    name: str
    settings: dict[str, bool | int | float | str]
    parts: "tuple[RuleSpec, ...]" = ()

    @staticmethod
    def sum(parts: "Sequence[RuleSpec]") -> "RuleSpec":
        """The sum of these, or the only one."""
        return parts[0] if len(parts) == 1 else RuleSpec("+".join(map(str, parts)), {}, (*parts,))

    @property
    def summands(self) -> "tuple[RuleSpec, ...]":
        """The parts of a sum, or else this rule alone."""
        return self.parts or (self,)

    def __str__(self) -> str:
        """The form that `--rule` takes, such as `topk:keep=0.05,scope=map`."""
        settings = ",".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name}:{settings}" if settings else self.name


@dataclass(frozen=True)
class Recipe:
    """How a model is trained, once for each seed. The first seed also serves the other measures."""

    epochs: int
    lr: float
    seeds: tuple[int, ...]
    optimizer: str = "sgd"  # with one cycle; "adamw" warms up and decays; "adam" is constant
    test_at: str = "end"  # or "best": where validation accuracy is highest
    augment: bool = False  # random shifts and flips
    normalise: bool = True  # by the training images' mean and deviation; else pixels are 0 to 1
    weight_decay: float | None = None  # None: the optimizer's usual one
    head_lr: float | None = None  # of the output layer; None: `lr`
    budgets: tuple[float, ...] = (1.0,)  # fractions of the epochs' steps, ascending; 1 is one
    tune: tuple[float, ...] = ()  # factors of both rates, which each side tries beside 1


@dataclass(frozen=True)
class Attack:
    """A targeted attack on the cell's pretrained model, which takes the place of training."""

    victims: tuple[str, ...]  # the models that the images are then shown to; never their paths
    iterations: int
    images: int


@dataclass(frozen=True)
class Cell:
    """The settings of one experiment."""

    model: str
    data: str  # the data set's name, never its path
    size: int  # of an image's side, in pixels; 0 for a user's task
    rule: RuleSpec
    layers: tuple[str, ...]  # as asked for; empty: the default for the rule
    method: str
    device: str
    dtype: str
    batch: int
    recipe: Recipe
    attack: Attack | None = None
    launch: Launch = "eager"  # of a timed step: from Python, or replayed from CUDA graphs
    task: str | None = None  # a named task, or a user's, which is then also `model` and `data`
    autocast: bool = False  # to bfloat16, on both sides
    compile: bool = False  # on both sides
    # The first so many images of each class, by split. None: all.
    per_class: int | None = None
    validation_per_class: int | None = None
    test_per_class: int | None = None
    trials: int | None = None  # of the timing. None: as many as a narrow interval takes

    @property
    def shown_method(self) -> str:
        """No method runs in a baseline's cell or in pruning, whatever was asked for."""
        return NO_METHOD if self.rule.name in ("dense", "prune") else self.method


@dataclass(frozen=True)
class LayerCheck:
    """One layer's gradients, against the rule's reference and against dense autograd."""

    name: str
    method: str  # the method that ran; for `auto`, its choice
    error: float | None  # against the rule's reference
    cosine: float | None  # to the dense gradient
    relative_error: float | None  # against the dense gradient
    added_variance: float | None = None  # the squared distance to the dense gradient
    batch_variance: float | None = None  # of the dense gradient, between batches


@dataclass(frozen=True)
class Check:
    """Whether the method computes the rule, on a real batch."""

    max_error: float | None
    layers: tuple[LayerCheck, ...]
    bypassed: tuple[str, ...] = ()  # chosen, but never called by the model, so left dense
    cosine: float | None = None  # to the dense gradient, over all of the model's parameters
    checked: tuple[str, ...] = ()  # for each rule, as in `regrad.Report`


@dataclass(frozen=True)
class Speedup:
    """The median of dense time over rule time, with its 95% confidence interval."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class StepTimes:
    """The median time of each part of a training step."""

    forward: float  # with the loss
    backward: float
    optimizer: float

    @property
    def total(self) -> float:
        return self.forward + self.backward + self.optimizer


@dataclass(frozen=True)
class Speed:
    backward: Speedup
    step: Speedup
    dense: StepTimes
    rule: StepTimes
    pairs: int
    builds: int | None = None  # trials, each of two new models; None: one, with intervals by pair


@dataclass(frozen=True)
class Footprint:
    """What one forward and backward pass allocates, on top of the model and the batch."""

    peak_bytes: int
    saved_bytes: int  # still alive when the forward pass ends
    # The most that is allocated in each of 50 equal spans of time: as many for the forward pass
    # as for backward. Unlike the rest it varies between runs, and is None on a GPU.
    timeline: tuple[int, ...] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Memory:
    dense: Footprint
    rule: Footprint


@dataclass(frozen=True)
class GradientError:
    """The gradient's squared distance from the dense one, over its variance between batches."""

    whole: float  # of all parameters together
    median: float  # of the parameter tensors, since one of them can hold most of the variance

    @property
    def value(self) -> float:
        return max(self.whole, self.median)


@dataclass(frozen=True)
class CurvePoint:
    epoch: float
    train_loss: float  # the mean since the point before
    validation_accuracy: float


@dataclass(frozen=True)
class PairedStep:
    """A step of a training, and a dense step on the same weights and batch."""

    step: int  # counted from 1
    dense: float
    rule: float


@dataclass(frozen=True)
class ExampleScores:
    """The metric of each test example, in the split's order."""

    count: int
    packed: bytes = field(repr=False)  # little-endian float32, compressed by zlib

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(len(values), zlib.compress(struct.pack(f"<{len(values)}f", *values), 9))

    @property
    def values(self) -> tuple[float, ...]:
        if not 0 < self.count <= MAX_TEST_SIZE:
            raise UserError(
                f"A record has {self.count:,} test examples, not 1 to {MAX_TEST_SIZE:,}."
            )
        try:
            raw = zlib.decompressobj().decompress(self.packed, 4 * self.count + 1)
            return struct.unpack(f"<{self.count}f", raw)
        except (zlib.error, struct.error) as error:
            raise UserError(f"A record's scores by example are damaged: {error}") from error


@dataclass(frozen=True)
class Training:
    """One seed's training.

    If it diverged, its curve ends there. It then scores 0, or in a task's own metric, where 0 may
    be good, what the untrained model does.
    """

    seed: int
    test_accuracy: float
    diverged: bool
    curve: tuple[CurvePoint, ...]
    commit: str | None = None  # that it was trained with; with --reuse, not always the record's
    budget: float = 1.0
    rate_factor: float = 1.0  # of the recipe's rates
    steps: int = 0  # that it was to take
    seconds: float | None = field(default=None, compare=False)  # in those steps, busy or not
    paired: tuple[PairedStep, ...] = ()  # none in a dense training, or with a single budget
    examples: ExampleScores | None = None  # whose mean is `test_accuracy`
    # `step_cost` if the model was pruned on the way: each size by its steps, and pruning's own time
    shrinking_cost: float | None = None

    @property
    def step_cost(self) -> float | None:
        """A mean step's time, in dense steps."""
        return self.shrinking_cost or mean_step_cost(self.paired)


def moment_costs(pairs: Sequence[PairedStep]) -> list[float]:
    """In dense steps. Two pairs, in opposite orders, make a moment.

    Sums cancel a steady drift, and are right for a rule whose steps alternate.
    """
    moments = zip(pairs[::2], pairs[1::2], strict=False)
    return [(a.rule + b.rule) / (a.dense + b.dense) for a, b in moments]


def mean_step_cost(pairs: Sequence[PairedStep]) -> float | None:
    return fmean(costs) if (costs := moment_costs(pairs)) else None


@dataclass(frozen=True)
class Scores:
    """Test accuracy over the seeds."""

    mean: float
    std: float | None  # the sample standard deviation; None with one seed
    trainings: tuple[Training, ...]  # at a budget of 1, and at the rate that was chosen
    other_budgets: tuple[Training, ...] = ()  # at that rate too
    other_rates: tuple[Training, ...] = ()  # that were tried, and lost on the validation split


@dataclass(frozen=True)
class Accuracy:
    dense: Scores
    rule: Scores
    steps: int = 0  # of one training, at a budget of 1
    test_size: int | None = None
    metric: str = "accuracy"  # any other is not a fraction, and is shown as it is
    higher_is_better: bool = True


@dataclass(frozen=True)
class Size:
    parameters: int
    flops: int  # of one image's forward pass; a multiply-add counts as two


@dataclass(frozen=True)
class Round:
    """The model after a round of pruning. Its curves are in the record's own `accuracy`."""

    size: Size
    speed: Speed | None
    memory: Memory | None
    unretrained: Scores | None  # straight after pruning
    accuracy: Scores | None  # after retraining


@dataclass(frozen=True)
class Pruning:
    dense: Size
    rounds: tuple[Round, ...]

    @property
    def last(self) -> Size:
        return self.rounds[-1].size


@dataclass(frozen=True)
class Transfer:
    """What one model makes of the attacked images."""

    model: str  # a victim, or the attacked model itself
    seed: int
    iteration: int  # 0: the clean images
    accuracy: float  # on the true labels
    target_ranks: tuple[int, ...]  # of each image's target class; 1 is a success

    @property
    def successes(self) -> list[bool]:
        return [rank == 1 for rank in self.target_ranks]


@dataclass(frozen=True)
class Environment:
    """The code and the machine behind a record."""

    started: str  # when the run began: ISO 8601, UTC
    command: str
    commit: str | None  # of regrad; None unless it runs from its own git checkout
    dirty: bool | None
    versions: dict[str, str]  # python, regrad, torch, torchvision, numpy
    system: str
    cpu: str
    isa: str | None  # of the fused CPU kernel; None if it cannot be built
    threads: int
    gpu: str | None = None  # its name, if the cell ran on one


@dataclass(frozen=True)
class Record:
    """How one cell ended. A measure that was not asked for, or not reached, is None."""

    cell: Cell
    status: Status
    environment: Environment
    reason: str = ""  # why the status is not "ok"
    layout: Layout | None = None  # both sides run in it
    methods: dict[str, str] = field(default_factory=dict)  # by layer: the choices of `auto`
    check: Check | None = None
    speed: Speed | None = None
    memory: Memory | None = None
    accuracy: Accuracy | None = None
    format_version: int = FORMAT_VERSION
    pruning: Pruning | None = None  # then speed, memory and accuracy are the last round's
    transfer: tuple[Transfer, ...] = ()
    layout_timed: bool | None = None  # whether the layout was chosen for a timed cell
    # Of regrad, the data, the model, the rule, the method and the weights.
    digests: Digests | None = None  # None: an older record, or a cell that failed as it began
    gradient_error: GradientError | None = None
    # On its way from a worker to the error log. It is never stored.
    traceback: str | None = field(default=None, compare=False, repr=False)

    @property
    def retrained(self) -> bool:
        """Whether it was pruned after the dense training, and so had epochs that dense lacks."""
        return self.pruning is not None and "at" not in self.cell.rule.settings

    def successes_by_model(self) -> dict[str, list[float]]:
        """From `transfer`: each image's fraction of successes over the seeds, at the end."""
        last = max((each.iteration for each in self.transfer), default=0)
        by_seed: dict[str, list[list[bool]]] = defaultdict(list)
        for each in self.transfer:
            if each.iteration == last:
                by_seed[each.model].append(each.successes)
        return {
            model: [fmean(image) for image in zip(*seeds, strict=True)]
            for model, seeds in by_seed.items()
        }
