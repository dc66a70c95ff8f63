"""From blocks to cells. Every name is checked here, before anything runs."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import product
from typing import Any

import torch

import regrad
from regrad_bench.attack.images import DEFAULT_SIZE, find_targeted_images
from regrad_bench.attack.pretrained import pretrained_label
from regrad_bench.data import DEFAULT_DATA, resolve_data
from regrad_bench.errors import UserError, unknown
from regrad_bench.grid import PRODUCT_KEYS, Block
from regrad_bench.layers import match_layers
from regrad_bench.measure.optimizers import OPTIMIZERS
from regrad_bench.models import build_model, check_model_name
from regrad_bench.records import Attack, Cell, Recipe
from regrad_bench.rule_specs import parse_rule

MEASURES = ("speed", "memory", "accuracy", "transfer")
DTYPES = ("float32", "float64", "bfloat16", "float16")


@dataclass(frozen=True)
class Job:
    """A cell, with what it takes to run it."""

    cell: Cell
    source: str  # the data's name or path; the cell holds only its label
    measures: frozenset[str]
    weights: tuple[str, ...] = ()  # names or paths of an attack's model and then its victims

    @property
    def layout_key(self) -> tuple[object, ...]:
        """Equal for cells that have the same dense step."""
        cell = self.cell
        return self.source, cell.model, cell.size, cell.device, cell.dtype, cell.batch


def device_names() -> list[str]:
    """The devices of this machine."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    numbered = [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    return ["cpu", accelerator.type, *numbered]


def plan_jobs(blocks: Iterable[Block]) -> list[Job]:
    """The blocks' cells, in order. A cell named twice runs once, with the measures of both."""
    jobs: dict[str, Job] = {}
    for block in blocks:
        _check_names(block)
        for job in _expand(block):
            key = repr((job.cell, job.source, job.weights))
            jobs[key] = replace(job, measures=job.measures | jobs.get(key, job).measures)
    _check_layers(job.cell for job in jobs.values() if not job.cell.attack)
    return list(jobs.values())


def _expand(block: Block) -> Iterator[Job]:
    resolve = cache(resolve_data)  # a folder of images is walked once, not once a cell
    for values in product(*(getattr(block, key) for key in PRODUCT_KEYS)):
        choice: dict[str, Any] = dict(zip(PRODUCT_KEYS, values, strict=True))
        if block.victims:
            yield _attack_job(block, choice)
            continue
        source = DEFAULT_DATA if choice["data"] is None else choice["data"]
        cell = _cell(block, choice, resolve(source).label, resolve(source).native_size)
        if cell.rule.settings.get("row_sparse") and cell.recipe.optimizer != "adam":
            raise UserError(
                f"{cell.rule} needs --optimizer adam: SGD's weight decay moves every row."
            )
        yield Job(cell, source, frozenset(block.measure))


def _attack_job(block: Block, choice: dict[str, Any]) -> Job:
    images = find_targeted_images(choice["data"], choice["images"])
    weights = (choice["model"], *block.victims)
    model, *victims = labels = [pretrained_label(name) for name in weights]
    if len(set(labels)) < len(labels):
        raise UserError(f"An attack's models need different names, not {', '.join(labels)}.")
    attack = Attack(tuple(victims), choice["iterations"], len(images.files))
    cell = replace(_cell(block, choice, images.label, DEFAULT_SIZE), model=model, attack=attack)
    return Job(cell, choice["data"], frozenset(block.measure), weights)


def _cell(block: Block, choice: dict[str, Any], data: str, native_size: int) -> Cell:
    recipe = {field.name: choice[field.name] for field in fields(Recipe)}
    recipe["seeds"] = tuple(range(choice["seeds"]))
    return Cell(
        model=choice["model"],
        data=data,
        size=choice["size"] or native_size,
        rule=parse_rule(choice["rule"]),
        layers=block.layers,
        method=choice["method"],
        device=choice["device"],
        dtype=choice["dtype"],
        batch=choice["batch"],
        recipe=Recipe(**recipe),
    )


def _check_names(block: Block) -> None:
    if block.victims or "transfer" in block.measure:
        if not block.victims or block.measure != ("transfer",):
            raise UserError('An attack takes victims, and measure = "transfer" alone.')
    else:
        for model in block.model:
            check_model_name(model)
    _check_among("optimizer", block.optimizer, OPTIMIZERS)
    _check_among("test_at", block.test_at, ("end", "best"))
    _check_among("method", block.method, regrad.method_names())
    _check_among("measure", block.measure, MEASURES)
    _check_among("dtype", block.dtype, DTYPES)
    devices = device_names()
    for device in block.device:
        if device not in devices:
            raise UserError(f"This machine has no device {device!r}. It has: {', '.join(devices)}.")


def _check_among(kind: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            raise unknown(kind, name, list(choices))


def _check_layers(cells: Iterable[Cell]) -> None:
    choices = dict.fromkeys((cell.model, cell.size, cell.layers) for cell in cells if cell.layers)
    for name, size, patterns in choices:
        model = build_model(name, num_classes=10, channels=3, size=size)  # only its names matter
        try:
            match_layers(model, patterns)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
