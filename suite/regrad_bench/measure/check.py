"""Does the method compute the rule, on the very model and batch that get measured?"""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from torch import nn

import regrad
from regrad_bench.measure.layers import LAYER_TYPES, hidden_layers, match_layers
from regrad_bench.records import Check, LayerCheck, Record
from regrad_bench.tasks.workload import Attach, Batch


def with_check(record: Record, model: nn.Module, batch: Batch, rule: regrad.Rule) -> Record:
    """The record with the errors and methods by layer, and `wrong` if the check fails."""
    cell = record.cell
    layers: Sequence[Any] | None
    if isinstance(rule, regrad.CompressSaved):  # it reads globs its own way, and covers the model
        layers = [LAYER_TYPES.get(pattern, pattern) for pattern in cell.layers] or None
    elif cell.layers:
        layers = match_layers(model, cell.layers)
    else:
        layers = hidden_layers(model, *batch.inputs, forward=batch.forward)
    report = regrad.verify(
        model,
        rule,
        batch.inputs,
        layers,
        method=cell.method,
        loss=batch.loss,
        forward=batch.forward,
    )
    kept = [field.name for field in fields(LayerCheck)]
    by_layer = tuple(
        LayerCheck(*(getattr(layer, name) for name in kept)) for layer in report.layers
    )
    check = Check(report.max_error, by_layer, tuple(report.bypassed), report.cosine)
    record = replace(record, check=check, methods={each.name: each.method for each in by_layer})
    return record if report.ok else replace(record, status="wrong", reason=report.reason)


def as_checked(record: Record, rule: regrad.Rule) -> Attach:
    """Naming each layer's method keeps `auto` from measuring a choice that was never checked."""
    return partial(regrad.apply, rule=rule, layers=list(record.methods), method=record.methods)
