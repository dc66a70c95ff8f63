"""Does the method compute the rule, on the very model and batch that get measured?"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import regrad
from regrad_bench.layers import LAYER_TYPES, hidden_layers, match_layers
from regrad_bench.measure.workload import Workload
from regrad_bench.records import Check, LayerCheck


def check_method(workload: Workload, rule: regrad.Rule) -> tuple[Check, str | None]:
    """The errors by layer, and why the method is wrong (None if it is right)."""
    cell, model, batch = workload.cell, workload.model(), workload.first_batch()
    layers: Sequence[Any] | None
    if isinstance(rule, regrad.CompressSaved):  # it reads globs its own way, and covers the model
        layers = [LAYER_TYPES.get(pattern, pattern) for pattern in cell.layers] or None
    elif cell.layers:
        layers = match_layers(model, cell.layers)
    else:
        layers = hidden_layers(model, batch.images)
    report = regrad.verify(model, rule, batch.images, layers, method=cell.method, loss=batch.loss)
    kept = [field.name for field in fields(LayerCheck)]
    by_layer = tuple(
        LayerCheck(*(getattr(layer, name) for name in kept)) for layer in report.layers
    )
    check = Check(report.max_error, by_layer, tuple(report.bypassed), report.cosine)
    return check, None if report.ok else report.reason
