"""Attack a pretrained model, and ask the victims."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor, nn

from regrad_bench.core.progress import progress_bar
from regrad_bench.papers.attack.images import TargetedImages
from regrad_bench.papers.attack.steps import attack_steps
from regrad_bench.records import Cell, Transfer

JUDGED_AT = (20, 100, 300)  # and at the last iteration


def attacked_images(
    cell: Cell, model: nn.Module, pixels: Tensor, targets: Tensor, seed: int
) -> dict[int, Tensor]:
    """The images at each iteration that is judged."""
    assert cell.attack
    last = cell.attack.iterations
    kept: dict[int, list[Tensor]] = {at: [] for at in (*JUDGED_AT, last) if at <= last}
    torch.manual_seed(seed)
    resizing = torch.Generator().manual_seed(seed)  # its own, or a random rule would shift it
    batches = list(zip(pixels.split(cell.batch), targets.split(cell.batch), strict=True))
    total, label = len(batches) * last, f"attacking, seed {seed}"
    with progress_bar(desc=label, total=total, unit="step", position=1, leave=False) as bar:
        for batch in batches:
            steps = islice(attack_steps(model, *batch, resizing), last)
            for iteration, attacked in enumerate(steps, start=1):
                if iteration in kept:
                    kept[iteration].append(attacked.cpu())
                bar.update()
    return {iteration: torch.cat(parts) for iteration, parts in kept.items()}


@torch.no_grad()
def judge_images(
    judges: Mapping[str, nn.Module],
    stages: Mapping[int, Tensor],
    images: TargetedImages,
    seed: int,
    batch: int,
) -> Iterator[Transfer]:
    for name, judge in judges.items():
        for iteration, pixels in stages.items():
            logits = torch.cat([judge(scaled(part, judge)) for part in pixels.split(batch)]).cpu()
            # A tie or a NaN counts against the attack.
            ranks = (~(logits < logits.gather(1, images.targets[:, None]))).sum(1)
            accuracy = float((logits.argmax(1) == images.labels).double().mean())
            yield Transfer(name, seed, iteration, accuracy, tuple(ranks.tolist()))


def scaled(pixels: Tensor, model: nn.Module) -> Tensor:
    return (pixels / 255).to(next(model.parameters()))
