"""From blocks to jobs. Every name is checked here, before anything runs."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import regrad
from regrad_bench.config.cells import cell_of, check_values, combinations
from regrad_bench.config.defaults import settled
from regrad_bench.config.settings import Block
from regrad_bench.errors import UserError
from regrad_bench.execution.isolation import isolated
from regrad_bench.execution.job import Job, plugin_texts, rule_parts
from regrad_bench.measure.layers import check_modules, match_layers
from regrad_bench.models import model_names
from regrad_bench.plugins.labels import Labels, with_full_path
from regrad_bench.plugins.loading import group_of, installed, split_name
from regrad_bench.plugins.methods import check_method, method_plugin
from regrad_bench.records import RuleSpec
from regrad_bench.tasks.spec import Tried
from regrad_bench.treatments.baselines.freezing import freeze_parameters
from regrad_bench.treatments.catalog import (
    RULES,
    build_treatment,
    parse_rule,
    respelled,
    rule_plugin,
)
from regrad_bench.treatments.treatment import Demands


def plan_jobs(blocks: Iterable[Block]) -> list[Job]:
    """The blocks' cells, in order. A cell named twice runs once, with the measures of both."""
    tried = cache(_try)  # a folder of images is walked once, and a plug-in is loaded once
    typed = [job for block in blocks for job in _expand(block, tried)]
    _warn_of_clashes(typed)
    jobs: dict[str, Job] = {}
    for job in _with_labels(typed):
        key = repr((job.cell, job.task))
        jobs[key] = replace(job, measures=job.measures | jobs.get(key, job).measures)
    _check_layers(jobs.values())
    return list(jobs.values())


def built_in_names() -> dict[str, list[str]]:
    """By kind of plug-in. An entry point never takes one of these names over."""
    return {"rule": [*RULES], "method": regrad.method_names(), "model": model_names()}


def _try(plugin_of: Callable[[str], str | None], function: Callable[[str], Any], text: str) -> Any:
    return isolated(plugin_of(text), function, text)


def _expand(block: Block, tried: Tried) -> Iterator[Job]:
    check_values(block)
    for given in combinations(block):
        kind, choice = settled(block, given, tried)
        tried(method_plugin, check_method, choice["method"])
        rule, demands = tried(rule_plugin, _read_rule, choice["rule"])
        task, decided = kind.plan(choice, tried)
        cell = cell_of(choice | decided | {"rule": rule})
        _check_job(job := Job(cell, task, frozenset(choice["measure"]), demands))
        yield job


def _check_job(job: Job) -> None:
    cell, task, recipe = job.cell, job.task, job.cell.recipe
    for name in sorted(job.measures.difference(task.measures)):
        raise UserError(
            f"{cell.model} on {cell.data} has no {name} to measure. "
            f"Choose from {', '.join(task.measures)}."
        )
    is_plain_adam = recipe.optimizer == "adam" and not recipe.weight_decay
    row_sparse = any(part.settings.get("row_sparse") for part in cell.rule.summands)
    if task.takes_steps and row_sparse and not is_plain_adam:
        raise UserError(
            f"{cell.rule} needs --optimizer adam without weight decay, which moves every row."
        )
    if "gradient_error" in job.measures and cell.rule.name == "prune":
        raise UserError("prune changes the parameters' shapes, so it has no gradient_error.")
    if "accuracy" not in job.measures:
        return
    if len(recipe.budgets) > 1 and recipe.optimizer == "adam":
        raise UserError("Each budget needs a rate that decays: choose --optimizer adamw or sgd.")
    if job.demands.continues_dense and (len(recipe.budgets) > 1 or recipe.tune):
        raise UserError(f"{cell.rule} goes on from one dense training: give --budgets 1 --tune 1.")


def _read_rule(text: str) -> tuple[RuleSpec, Demands]:
    return (spec := parse_rule(text)), build_treatment(spec).demands


def _warn_of_clashes(jobs: Sequence[Job]) -> None:
    for kind, names in built_in_names().items():
        texts = (item for job in jobs for item in plugin_texts(job.cell).items())
        used = {split_name(text)[0] for key, text in texts if key.startswith(kind)}
        for name, entry in installed(group_of(kind)).items():
            if name in used and name in names:
                message = f"{name} is the built-in {kind}. To run {entry.value}, rename its entry."
                warnings.warn(message, stacklevel=3)


def _with_labels(jobs: Sequence[Job]) -> Iterator[Job]:
    """Move the plug-ins' paths from the cells, which records keep, to their jobs."""
    texts = [plugin_texts(job.cell) for job in jobs]
    distinct = {text for by_kind in texts for text in by_kind.values()}
    names = Labels(distinct)
    labels = {text: names.of(text) for text in distinct}
    full = {text: with_full_path(text) for text in distinct}
    for job, typed in zip(jobs, texts, strict=True):
        plugins = {kind: full[text] for kind, text in typed.items() if full[text] != labels[text]}
        changes: dict[str, Any] = {kind: labels[typed[kind]] for kind in plugins}
        parts = [changes.pop(key, None) for key in rule_parts(job.cell.rule)]
        changes["rule"] = respelled(job.cell.rule, parts)
        if job.cell.task == job.cell.model:  # a user's task
            changes |= dict.fromkeys(("task", "data"), labels[typed["model"]])
        yield replace(job, cell=replace(job.cell, **changes), plugins=plugins)


def _check_layers(jobs: Iterable[Job]) -> None:
    choices = {
        (
            type(job.task),
            job.cell.model,
            job.cell.size,
            job.cell.layers,
            job.demands.any_module,
            *_frozen(job),
        ): job
        for job in jobs
        if job.cell.layers or _frozen(job)
    }
    for job in choices.values():
        isolated(job.task.plugin, _match_layers, job)


def _frozen(job: Job) -> list[str]:
    baselines = (part.settings for part in job.cell.rule.summands if part.name == "dense")
    return [str(settings["freeze"]) for settings in baselines if "freeze" in settings]


def _match_layers(job: Job) -> None:
    if (model := job.task.layer_names_model(job.cell)) is None:
        return
    try:
        (check_modules if job.demands.any_module else match_layers)(model, job.cell.layers)
        for globs in _frozen(job):
            freeze_parameters(model, globs)
    except UserError as error:
        raise UserError(f"{job.cell.model}: {error}") from error
