"""Plans: what pruning removed from a model, round by round, and their JSON files."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from regrad.core.atomic_write import atomic_write
from regrad.core.layers import label
from regrad.core.table import table
from regrad.errors import near
from regrad.pruning.costs import Cost, describe
from regrad.pruning.cuts import UNCUT, Cut
from regrad.pruning.history import History, Shapes, history, remember, shapes_of
from regrad.pruning.holders import refuse_wrapper, retire
from regrad.pruning.pretrained import from_pretrained
from regrad.pruning.surgery import Optimizers, read_optimizers, resize

FORMAT_VERSION = 2  # adds the optional `tensors` and `sizes` to a cut
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True, repr=False)
class PruningPlan:
    """Every round of pruning that a model has been through. Print it to see what each layer lost.

    It includes the rounds of the model's submodules, and the model's part of its parent's. If
    something else changes a parameter's shape, such as a new head, the next plan starts from there.

    Attributes:
        shapes: Each parameter's shape before the first round.
        rounds: For each round, the `removed_outputs` and `removed_inputs` of the layers that it
            changes, by name. They are numbered as at the start of that round. Other modules list
            the `tensors` and `sizes` that follow, such as a norm's weight or `num_heads`.
        skipped: The layers that the last call could choose from and left whole, each with the
            reason. Like `before` and `after`, it is not saved.
        before: The model's `parameters`, the `flops` of a forward pass on the examples, and with
            `speedup=` the `seconds` of a training step, before the last call.
        after: The same after it.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        >>> regrad.prune_filters(model, torch.randn(1, 4), filters={"0": [0, 3]})
        Plan of 1 round
        layer  outputs removed  inputs removed
        0      2                -
        1      -                2
        Parameters: 58 → 44 (76%)
        FLOPs: 96 → 72 (75%)
    """

    shapes: Shapes
    rounds: tuple[dict[str, Cut], ...]
    skipped: dict[str, str] = field(default_factory=dict, compare=False)
    before: Cost | None = field(default=None, compare=False)
    after: Cost | None = field(default=None, compare=False)

    def apply(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        """Remove the same filters from another model, so that the pruned checkpoint loads.

        Args:
            model: A fresh model, or one that has been through the first rounds and gets the rest.
            optimizer: An optimizer or a list of them, to carry on with sliced state.

        Raises:
            ValueError: The model's parameters have other names or shapes, or it has been through
                the whole plan already. After any error, nothing has changed.
        """
        check_model(model)
        optimizers, past = read_optimizers(optimizer), history(model)
        done = len(past.rounds)
        if done and (past.shapes, past.rounds) == (self.shapes, self.rounds[:done]):
            if done == len(self.rounds):
                raise ValueError("the model has been through this plan already")
        else:
            done = 0
            self._check_fits(model)
        self._check_layers(model)
        carry_out(self, model, done, optimizers)

    def from_pretrained(
        self, model_class: type, folder: str | os.PathLike[str], **kwargs: Any
    ) -> Any:
        """Load what a pruned Hugging Face model's `save_pretrained` wrote.

        Its config still has the whole model's sizes, so the class alone refuses the weights.

        Args:
            model_class: The model's own class, such as `LlamaForCausalLM`, and no Auto class.
            folder: Where it was saved.
            **kwargs: For the class's `from_pretrained`.

        Returns:
            The pruned model with its weights.

        Raises:
            TypeError: The class is no model of Hugging Face's.
            ValueError: The plan is for another model.
        """
        return from_pretrained(model_class, self.apply, folder, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `load_plan`.

        Args:
            path: The file. An existing one is replaced whole, or not at all.
        """
        with atomic_write(path) as draft:
            draft.write_text(_encode(self) + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        names = dict.fromkeys(name for cuts in self.rounds for name in cuts)
        rows = []
        for name in names:
            cuts = [by_layer.get(name, UNCUT) for by_layer in self.rounds]
            outputs = sum(len(cut.removed_outputs) for cut in cuts)
            inputs = sum(len(cut.removed_inputs) for cut in cuts)
            if outputs or inputs:
                rows.append((label(name), str(outputs or "-"), str(inputs or "-")))
        count = f"{len(self.rounds)} round{'' if len(self.rounds) == 1 else 's'}"
        lines = [f"Plan of {count}", table(("layer", "outputs removed", "inputs removed"), rows)]
        sizes = {name for cuts in self.rounds for cut in cuts.values() for name, _ in cut.sizes}
        if sizes:
            lines.append(f"Attributes that shrink: {', '.join(sorted(sizes))}")
        if self.before and self.after:
            lines += describe(self.before, self.after)
        if self.skipped:
            lines.append(f"Layers left whole: {len(self.skipped)}; `skipped` says why")
        return "\n".join(lines)

    def _check_fits(self, model: nn.Module) -> None:
        shapes = shapes_of(model)
        for name in self.shapes | shapes:
            if (wanted := self.shapes.get(name)) != (found := shapes.get(name)):
                raise ValueError(
                    f"the plan is for another model: parameter {name!r} is "
                    f"{'missing' if wanted is None else wanted} in the plan and "
                    f"{'missing' if found is None else found} in this model"
                )

    def _check_layers(self, model: nn.Module) -> None:
        layers = dict(model.named_modules())
        for name in (name for cuts in self.rounds for name in cuts if name not in layers):
            raise ValueError(
                f"the plan is for another model: there is no layer {name!r}. {near(name, layers)}"
            )


def load_plan(path: str | os.PathLike[str]) -> PruningPlan:
    """Read a plan that `PruningPlan.save` wrote.

    Args:
        path: The JSON file.

    Returns:
        The plan, ready to apply to a fresh model.

    Raises:
        ValueError: The file is not a plan, has another format version, or is over 64 MiB.

    Examples:
        >>> model, fresh = (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)) for _ in range(2))
        >>> regrad.prune_filters(model, torch.randn(1, 4), ratio=0.5).save("plan.json")
        >>> regrad.load_plan("plan.json").apply(fresh)
        >>> fresh.load_state_dict(model.state_dict())
        <All keys matched successfully>
    """
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is not a pruning plan: it is over {MAX_BYTES // 2**20} MiB")
    return _decode(data, str(path))


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers with no size yet; run it once before pruning")
    refuse_wrapper(model)


def carry_out(
    plan: PruningPlan, model: nn.Module, done: int, optimizers: Sequence[Optimizer]
) -> None:
    """Take the model through the plan's rounds after the first `done`."""
    retire(resize(model, plan.rounds[done:], optimizers))
    remember(model, History(plan.shapes, plan.rounds))


def _encode(plan: PruningPlan) -> str:
    """In format 1 if that can hold it."""
    rounds = [{name: cut.as_data() for name, cut in cuts.items()} for cuts in plan.rounds]
    newer = any(cut.tensors or cut.sizes for cuts in plan.rounds for cut in cuts.values())
    version = FORMAT_VERSION if newer else 1
    return json.dumps({"format_version": version, "shapes": plan.shapes, "rounds": rounds})


def _decode(data: bytes | str, where: str) -> PruningPlan:
    import msgspec

    try:
        content = json.loads(data)
        if not isinstance(content, dict) or "format_version" not in content:
            raise ValueError("it has no format_version")
        if (version := content["format_version"]) in (1, FORMAT_VERSION):
            stored = {key: content[key] for key in History._fields if key in content}
            return msgspec.convert(stored, PruningPlan)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"{where} is not a pruning plan: {error}") from error
    raise ValueError(
        f"{where} is a plan in format {version!r}, and this regrad reads 1 and {FORMAT_VERSION}"
    )
