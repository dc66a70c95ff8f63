"""From blocks to cells. Every name is checked here, before anything runs."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import product
from typing import Any

import torch

import regrad
from regrad_bench.config.grid import MAX_COUNTS, PRODUCT_KEYS, Block
from regrad_bench.core.paths import typed_path
from regrad_bench.data import DEFAULT_DATA, load_data, resolve_data
from regrad_bench.data.cache import command_token
from regrad_bench.data.sources import ENTRY_POINTS, NAMED
from regrad_bench.errors import UserError, unknown
from regrad_bench.execution.isolation import isolated
from regrad_bench.measure.layers import match_layers
from regrad_bench.models import build_model, check_model_name, is_plugin_model, model_names
from regrad_bench.papers.attack.images import DEFAULT_SIZE, find_targeted_images
from regrad_bench.papers.attack.pretrained import pretrained_label
from regrad_bench.plugins.labels import Labels, with_full_path
from regrad_bench.plugins.loading import group_of, installed, split_name, split_plugin
from regrad_bench.plugins.methods import check_method
from regrad_bench.records import Attack, Cell, Recipe, RuleSpec
from regrad_bench.tasks.optimizers import OPTIMIZERS
from regrad_bench.tasks.workload import Workload
from regrad_bench.treatments.catalog import RULES, build_rule, parse_rule, respelled
from regrad_bench.treatments.pruning.settings import Prune

MEASURES = ("speed", "memory", "accuracy", "transfer")
DTYPES = ("float32", "float64", "bfloat16", "float16")
_PLUGIN_KINDS = ("model", "rule", "method")

_Tried = Callable[[str, Callable[[str], Any], str], Any]


@dataclass(frozen=True)
class Job:
    """A cell, with what it takes to run it."""

    cell: Cell
    source: str  # the data's name or path; the cell holds only its label
    measures: frozenset[str]
    weights: tuple[str, ...] = ()  # names or paths of an attack's model and then its victims
    # For the cell's "model", "rule" and "method": the text with its paths, where it has any.
    plugins: dict[str, str] = field(default_factory=dict)
    token: str = field(default_factory=command_token)  # made here, it travels to each worker
    pruning: Prune | None = None  # the rule's settings, if it prunes filters

    def workload(self) -> Workload:
        """In the contiguous layout. This loads the data."""
        data = load_data(self.source, self.cell.size, self.token)
        return Workload(self.cell, data, model_source=self.model)

    @property
    def dense_plugin(self) -> str | None:
        """The name of a plug-in that even a dense step runs."""
        if self.cell.attack:
            return None
        return _plugin("model", self.cell.model) or _plugin("data", self.source)

    @property
    def rule_plugin(self) -> str | None:
        """The name of a plug-in that the dense baseline does not need."""
        return _plugin("rule", self.cell.rule.name) or _plugin("method", self.cell.method)

    @property
    def model(self) -> str:
        return self.plugins.get("model", self.cell.model)

    @property
    def rule(self) -> RuleSpec:
        """What `build_rule` takes."""
        rule = self.cell.rule
        return respelled(rule, self.plugins["rule"]) if "rule" in self.plugins else rule

    @property
    def method(self) -> str:
        return self.plugins.get("method", self.cell.method)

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
    typed: list[Job] = []
    tried = cache(_try)  # a folder of images is walked once, and a plug-in is loaded once
    for block in blocks:
        _check_names(block, tried)
        typed += _expand(block, tried)
    _warn_of_clashes(typed)
    jobs: dict[str, Job] = {}
    for job in _with_labels(typed):
        key = repr((job.cell, job.source, job.weights))
        jobs[key] = replace(job, measures=job.measures | jobs.get(key, job).measures)
    _check_layers(job for job in jobs.values() if not job.cell.attack)
    return list(jobs.values())


def built_in_names() -> dict[str, list[str]]:
    """By kind of plug-in. An entry point never takes one of these names over."""
    return {"rule": [*RULES], "method": regrad.method_names(), "model": model_names()}


def is_plugin_data(source: str) -> bool:
    if source in NAMED:
        return False
    in_file = split_plugin(source) is not None and not os.path.isdir(typed_path(source))  # noqa: PTH112 (never raises)
    return in_file or source in installed(ENTRY_POINTS)


def _plugin(kind: str, text: str) -> str | None:
    """The plug-in's name, unless the text is that of something built in."""
    name = split_name(text)[0]
    if kind == "data":
        return name if is_plugin_data(text) else None
    if name in built_in_names()[kind]:
        return None
    return name if split_plugin(text) or name in installed(group_of(kind)) else None


def _try(kind: str, function: Callable[[str], Any], text: str) -> Any:
    return isolated(_plugin(kind, text), function, text)


def _read_rule(text: str) -> tuple[RuleSpec, Prune | None]:
    rule = build_rule(spec := parse_rule(text))
    if not isinstance(rule, Prune):
        return spec, None
    if rule.retrain > (most := MAX_COUNTS["epochs"]):
        raise UserError(f"Rule {text!r}: retrain is at most {most:,} epochs.")
    return spec, Prune(*(getattr(rule, each.name) for each in fields(Prune)))


def _label_and_size(source: str) -> tuple[str, int]:
    found = resolve_data(source)
    return found.label, found.native_size


def _warn_of_clashes(jobs: Sequence[Job]) -> None:
    for kind, names in built_in_names().items():
        used = {split_name(str(getattr(job.cell, kind)))[0] for job in jobs}
        for name, entry in installed(group_of(kind)).items():
            if name in used and name in names:
                message = f"{name} is the built-in {kind}. To run {entry.value}, rename its entry."
                warnings.warn(message, stacklevel=3)


def _with_labels(jobs: Sequence[Job]) -> Iterator[Job]:
    """Move the plug-ins' paths from the cells, which records keep, to their jobs."""
    texts = [{kind: str(getattr(job.cell, kind)) for kind in _PLUGIN_KINDS} for job in jobs]
    distinct = {text for by_kind in texts for text in by_kind.values()}
    names = Labels(distinct)
    labels = {text: names.of(text) for text in distinct}
    full = {text: with_full_path(text) for text in distinct}
    for job, typed in zip(jobs, texts, strict=True):
        plugins = {kind: full[text] for kind, text in typed.items() if full[text] != labels[text]}
        changes: dict[str, Any] = {kind: labels[typed[kind]] for kind in plugins}
        if "rule" in changes:
            changes["rule"] = respelled(job.cell.rule, changes["rule"])
        yield replace(job, cell=replace(job.cell, **changes), plugins=plugins)


def _expand(block: Block, tried: _Tried) -> Iterator[Job]:
    for values in product(*(getattr(block, key) for key in PRODUCT_KEYS)):
        choice: dict[str, Any] = dict(zip(PRODUCT_KEYS, values, strict=True))
        choice["rule"], pruning = tried("rule", _read_rule, choice["rule"])
        if block.victims:
            yield _attack_job(block, choice)
            continue
        source = DEFAULT_DATA if choice["data"] is None else choice["data"]
        cell = _cell(block, choice, *tried("data", _label_and_size, source))
        if cell.rule.settings.get("row_sparse") and cell.recipe.optimizer != "adam":
            raise UserError(
                f"{cell.rule} needs --optimizer adam: SGD's weight decay moves every row."
            )
        yield Job(cell, source, frozenset(block.measure), pruning=pruning)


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
    recipe = {each.name: choice[each.name] for each in fields(Recipe)}
    recipe["seeds"] = tuple(range(choice["seeds"]))
    return Cell(
        model=choice["model"],
        data=data,
        size=choice["size"] or native_size,
        rule=choice["rule"],
        layers=block.layers,
        method=choice["method"],
        device=choice["device"],
        dtype=choice["dtype"],
        batch=choice["batch"],
        recipe=Recipe(**recipe),
    )


def _check_names(block: Block, tried: _Tried) -> None:
    if block.victims or "transfer" in block.measure:
        if not block.victims or block.measure != ("transfer",):
            raise UserError('An attack takes victims, and measure = "transfer" alone.')
    else:
        for model in block.model:
            tried("model", check_model_name, model)
    _check_among("optimizer", block.optimizer, OPTIMIZERS)
    _check_among("test_at", block.test_at, ("end", "best"))
    for method in block.method:
        tried("method", check_method, method)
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


def _check_layers(jobs: Iterable[Job]) -> None:
    choices = {(j.cell.model, j.cell.size, j.cell.layers): j for j in jobs if j.cell.layers}
    for job in choices.values():
        isolated(_plugin("model", job.cell.model), _match_layers, job)


def _match_layers(job: Job) -> None:
    name, size = job.cell.model, job.cell.size
    if is_plugin_model(name):  # it may fit no other data than its own
        model = job.workload().model()
    else:
        model = build_model(name, num_classes=10, channels=3, size=size)  # for its names alone
    try:
        match_layers(model, job.cell.layers)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
