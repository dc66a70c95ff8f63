"""An attack as a task: the treatment goes on the attacked model, and its measure is `transfer`."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from regrad_bench.core.hashing import of_file, of_values
from regrad_bench.errors import UserError
from regrad_bench.models.hub import pretrained_label
from regrad_bench.papers.attack.images import DEFAULT_SIZE, TargetedImages, find_targeted_images
from regrad_bench.papers.attack.pretrained import (
    Pretrained,
    load_pretrained,
    pretrained_digest,
)
from regrad_bench.papers.attack.steps import attack_steps
from regrad_bench.papers.attack.transfer import attacked_images, judge_images, scaled
from regrad_bench.records import Attack, Cell, Digests, Record
from regrad_bench.tasks.classification import ImageBatch
from regrad_bench.tasks.spec import SUBSETS, TaskSpec, Tried
from regrad_bench.tasks.workload import Attach, Workload

CHECKED_IMAGES = 2  # float64 convolutions are slow


@dataclass(frozen=True)
class AttackWorkload(Workload):
    kind = "An attack"
    images: TargetedImages
    judges: Mapping[str, Pretrained]  # by their labels, the attacked one first; they stay dense

    @cached_property
    def pixels(self) -> Tensor:
        return self.images.read(self.cell.size)

    def new_model(self) -> nn.Module:
        return deepcopy(self.judges[self.cell.model])

    def first_batch(self) -> ImageBatch:
        few = scaled(self.pixels[:CHECKED_IMAGES], self.judges[self.cell.model]).requires_grad_()
        return ImageBatch(few, self.images.targets[:CHECKED_IMAGES].to(self.cell.device))

    def own_measures(
        self, record: Record, attach: Attach, measures: Collection[str]
    ) -> Iterator[Record]:
        if "transfer" not in measures:
            return
        cell, pixels, model = self.cell, self.pixels, self.model(attach)
        for seed in cell.recipe.seeds:
            stages = {0: pixels} | attacked_images(cell, model, pixels, self.images.targets, seed)
            found = judge_images(self.judges, stages, self.images, seed, cell.batch)
            yield (record := replace(record, transfer=(*record.transfer, *found)))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.images.files) / self.cell.batch)

    def dense_step(self) -> Callable[[], object]:
        """An iteration on one batch."""
        count, resizing = self.cell.batch, torch.Generator().manual_seed(0)
        pixels, targets = self.pixels[:count], self.images.targets[:count]
        return partial(next, attack_steps(self.model(), pixels, targets, resizing))


@dataclass(frozen=True)
class TargetedAttack(TaskSpec):
    measures = ("transfer",)
    has_layout = False  # a pretrained model comes in its own
    takes_steps = False
    not_taken = ("task", *SUBSETS, "budgets", "tune", "head_lr", "weight_decay")
    why_not_taken = 'An attack, with victims and measure = "transfer", trains nothing.'
    victims: tuple[str, ...]  # names or paths
    attack: Attack

    @classmethod
    def plan(cls, choice: Mapping[str, Any], tried: Tried) -> tuple[Self, dict[str, Any]]:
        if not choice["victims"] or choice["measure"] != cls.measures:
            raise UserError('An attack takes victims, and measure = "transfer" alone.')
        images = find_targeted_images(choice["data"], choice["images"])
        model, *victims = labels = list(
            map(pretrained_label, (choice["model"], *choice["victims"]))
        )
        if len(set(labels)) < len(labels):
            raise UserError(f"An attack's models need different names, not {', '.join(labels)}.")
        attack = Attack(tuple(victims), choice["iterations"], len(images.files))
        task = cls(choice["model"], choice["data"], choice["victims"], attack)
        size = choice["size"] or DEFAULT_SIZE
        return task, {"model": model, "data": images.label, "size": size, "attack": attack}

    def load(self, cell: Cell) -> AttackWorkload:
        images = find_targeted_images(self.source, self.attack.images)
        highest = int(max(images.labels.max(), images.targets.max())) + 1
        models = {}
        for label, source in self._weights(cell).items():
            model = models[label] = load_pretrained(source, cell.device, cell.dtype)
            if model.num_classes < highest:
                raise UserError(
                    f"{label} has {model.num_classes} classes; {cell.data} names {highest}."
                )
            if model.num_classes != (classes := models[cell.model].num_classes):
                raise UserError(
                    f"{label} has {model.num_classes} classes and {cell.model} has {classes}, "
                    "so a target's number does not mean the same to both."
                )
        return AttackWorkload(cell, images, models)

    def digests(self, cell: Cell, loading: bool) -> Digests:
        images = find_targeted_images(self.source, self.attack.images)
        content = [*map(of_file, images.files), images.labels.tolist(), images.targets.tolist()]
        weights = {label: pretrained_digest(each) for label, each in self._weights(cell).items()}
        return {"data": {"images": of_values(content)}, "weights": weights}

    def own_epochs(self, measures: Collection[str]) -> int:
        return self.attack.iterations if "transfer" in measures else 0

    def shown(self, cell: Cell) -> dict[str, object]:
        return vars(self.attack) | {"victims": ",".join(self.attack.victims)}

    def _weights(self, cell: Cell) -> dict[str, str]:
        """The name or path of each model, by its label."""
        labels = cell.model, *self.attack.victims
        return dict(zip(labels, (self.model, *self.victims), strict=True))
