"""An attack cell: check the rule on the pretrained model, attack it, and ask the victims."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

from regrad_bench.errors import UserError
from regrad_bench.execution.planning import Job
from regrad_bench.measure.check import as_checked, with_check
from regrad_bench.papers.attack.images import TargetedImages, find_targeted_images
from regrad_bench.papers.attack.pretrained import Pretrained, load_pretrained
from regrad_bench.papers.attack.steps import attack_steps
from regrad_bench.records import Cell, Record, Transfer
from regrad_bench.tasks.workload import Batch
from regrad_bench.treatments.catalog import build_rule
from regrad_bench.treatments.dense import Dense
from regrad_bench.treatments.pruning.settings import Prune

JUDGED_AT = (20, 100, 300)  # and at the last iteration
CHECKED_IMAGES = 2  # float64 convolutions are slow


def attack_inputs(job: Job) -> tuple[TargetedImages, dict[str, Pretrained]]:
    """The images, and the models by their labels: the attacked one first."""
    cell = job.cell
    assert cell.attack
    images = find_targeted_images(job.source, cell.attack.images)
    highest = int(max(images.labels.max(), images.targets.max())) + 1
    models = {}
    for label, source in zip((cell.model, *cell.attack.victims), job.weights, strict=True):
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
    return images, models


def attack_stages(record: Record, job: Job) -> Iterator[Record]:
    """The record as it stands after each stage."""
    cell, rule = job.cell, build_rule(job.rule)
    if isinstance(rule, Prune):
        raise UserError("An attack takes a rule or a baseline, not prune.")
    images, judges = attack_inputs(job)
    pixels = images.read(cell.size)
    attacked = deepcopy(judges[cell.model])  # its judge stays dense
    if isinstance(rule, Dense):
        rule.attach(attacked)
    else:
        few = _scaled(pixels[:CHECKED_IMAGES], attacked).requires_grad_()
        batch = Batch(few, images.targets[:CHECKED_IMAGES].to(cell.device))
        yield (record := with_check(record, attacked, batch, rule))
        if record.status == "wrong":
            return
        as_checked(record, rule)(attacked)
    if "transfer" not in job.measures:
        return
    for seed in cell.recipe.seeds:
        stages = {0: pixels} | _attack(cell, attacked, pixels, images.targets, seed)
        found = _judge(judges, stages, images, seed, cell.batch)
        yield (record := replace(record, transfer=(*record.transfer, *found)))


def _attack(
    cell: Cell, model: Pretrained, pixels: Tensor, targets: Tensor, seed: int
) -> dict[int, Tensor]:
    """The images at each iteration that is judged."""
    assert cell.attack
    last = cell.attack.iterations
    kept: dict[int, list[Tensor]] = {at: [] for at in (*JUDGED_AT, last) if at <= last}
    torch.manual_seed(seed)
    resizing = torch.Generator().manual_seed(seed)  # its own, or a random rule would shift it
    batches = list(zip(pixels.split(cell.batch), targets.split(cell.batch), strict=True))
    total, label = len(batches) * last, f"attacking, seed {seed}"
    with tqdm(desc=label, total=total, unit="step", position=1, leave=False, disable=None) as bar:
        for batch in batches:
            steps = islice(attack_steps(model, *batch, resizing), last)
            for iteration, attacked in enumerate(steps, start=1):
                if iteration in kept:
                    kept[iteration].append(attacked.cpu())
                bar.update()
    return {iteration: torch.cat(parts) for iteration, parts in kept.items()}


@torch.no_grad()
def _judge(
    judges: Mapping[str, Pretrained],
    stages: Mapping[int, Tensor],
    images: TargetedImages,
    seed: int,
    batch: int,
) -> Iterator[Transfer]:
    for name, judge in judges.items():
        for iteration, pixels in stages.items():
            logits = torch.cat([judge(_scaled(part, judge)) for part in pixels.split(batch)]).cpu()
            # A tie or a NaN counts against the attack.
            ranks = (~(logits < logits.gather(1, images.targets[:, None]))).sum(1)
            accuracy = float((logits.argmax(1) == images.labels).double().mean())
            yield Transfer(name, seed, iteration, accuracy, tuple(ranks.tolist()))


def _scaled(pixels: Tensor, model: Pretrained) -> Tensor:
    return (pixels / 255).to(next(model.parameters()))
