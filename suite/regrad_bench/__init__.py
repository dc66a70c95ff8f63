"""The suite behind the `regrad` command. Importing it loads neither torch nor pandas."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from regrad_bench.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor, nn

    from regrad_bench.advice.result import Advice

__all__ = ["Task", "advise", "checkpoint_blocks", "load_run"]


def advise(
    model: "nn.Module",
    batch: Any,
    loss: "Callable[[nn.Module, Any], Tensor]",
    memory: float | None = None,
    *,
    optimizer: str = "sgd",
) -> "Advice":
    """Measure regrad's rules and the plain alternatives on this model and machine, and choose.

    It works on copies, two or three at a time, in this process and with torch's present settings.
    The model, the batch, all gradients and the random state are left alone. A copy has no rule,
    so remove yours before you apply the advice. It is put in training mode if the model is in eval
    mode as `from_pretrained` leaves it, with or without peft's adapters. A candidate that fails, or
    for which torch runs out of memory, gets a row with the reason.

    Args:
        model: The model as you train it, on one device. A dense step must fit in memory.
        batch: One real batch, of any structure and of the size that you train with.
        loss: `loss(model, batch)` runs the model that it is handed, and gives a scalar.
        memory: The most bytes that the forward and backward pass may allocate, such as `2e9`.
            The weights, the batch and the optimizer's state come on top.
        optimizer: "sgd" (with momentum), "adamw" or "adam". Its update is timed with the step.

    Returns:
        The figures and the recommendation, which print as a table.

    Raises:
        regrad_bench.errors.UserError: An argument is not as described, or the dense step fails.

    Examples:
        >>> import regrad_bench
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> batch = torch.randn(16, 8), torch.randint(2, (16,))
        >>> def loss(model, batch):
        ...     return nn.functional.cross_entropy(model(batch[0]), batch[1])
        >>> advice = regrad_bench.advise(model, batch, loss)
        >>> print(advice)
        candidate    step speed-up    peak, MB    error
        ...
        >>> handle = regrad.apply(model, advice.rules)
    """
    from regrad_bench.advice.live import advise_on

    return advise_on(model, batch, loss, memory, optimizer)


def checkpoint_blocks(model: "nn.Module") -> None:
    """Put torch's activation checkpointing on a model, in place, as `advise` measures it.

    It recomputes each block of the outermost `Sequential`s and `ModuleList`s, or each √n of n bare
    layers. A batch norm that is recomputed counts its batch twice.

    Args:
        model: The model. Its `state_dict` keeps its keys.

    Raises:
        regrad.Unsupported: The model has no such container.

    Examples:
        >>> import regrad_bench
        >>> model, calls = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
        >>> _ = model[0].register_forward_pre_hook(lambda *_: calls.append("forward"))
        >>> regrad_bench.checkpoint_blocks(model)
        >>> model(torch.randn(2, 4)).sum().backward()
        >>> calls
        ['forward', 'forward']
    """
    from regrad_bench.treatments.baselines import checkpointing

    checkpointing.checkpoint_blocks(model)


def load_run(folder: str | PathLike[str]) -> "pd.DataFrame":
    """Load a run as a table.

    Args:
        folder: A run's folder, which holds `records.jsonl`.

    Returns:
        A row for each record, with the columns of `summary.csv` at full precision. What was not
        measured is missing, and a column has the same dtype in every run.

    Raises:
        regrad_bench.errors.UserError: The folder holds no `records.jsonl`, a line of it is not a
            record, or it is in a format that this version does not read.

    Examples:
        >>> import regrad_bench
        >>> from regrad_bench.cli import main
        >>> command = "bench --model mlp:width=8 --method hooks --measure memory --out run"
        >>> main(command.split(), standalone_mode=False)  # doctest: +ELLIPSIS
        Records go to run ...
        >>> run = regrad_bench.load_run("run")
        >>> run[["model", "rule", "status"]]
                 model            rule status
        0  mlp:width=8  topk:keep=0.05     ok
    """
    from regrad_bench.core.paths import typed_path
    from regrad_bench.records import read_records
    from regrad_bench.report.rule_labels import labelled, read_labels
    from regrad_bench.report.summary import summary_table

    return summary_table(labelled(read_records(folder), read_labels(typed_path(folder))))
