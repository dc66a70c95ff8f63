"""Does the method compute the rule, on the very model and batch that get measured?"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import regrad
from regrad_bench.measure.heap import on_another_heap
from regrad_bench.measure.layers import Rules, bare
from regrad_bench.records import Check, LayerCheck, Record
from regrad_bench.tasks.modes import run_in_bfloat16
from regrad_bench.tasks.workload import Attach, Batch, Workload

Names = Sequence[list[str]]  # of each rule's layers


def with_check(
    record: Record, model: nn.Module, batch: Batch, rules: Rules, layers: Names, autocast: bool
) -> Record:
    """The record with the errors and methods by layer, and `wrong` if the check fails."""

    def forward(copy: nn.Module, *inputs: Tensor) -> Any:
        # Around the rules, as in the measured model.
        with run_in_bfloat16(copy) if autocast else nullcontext():
            return batch.forward(copy, *inputs)

    pairs, method = list(zip(map(bare, rules), layers, strict=True)), record.cell.method
    verify = partial(regrad.verify, model, pairs, batch.inputs, None, method, batch.loss, forward)
    report = on_another_heap(record.cell.device, verify)
    kept = [field.name for field in fields(LayerCheck)]
    by_layer = tuple(
        LayerCheck(*(getattr(layer, name) for name in kept)) for layer in report.layers
    )
    check = Check(report.max_error, by_layer, tuple(report.bypassed), report.cosine, report.checked)
    record = replace(record, check=check, methods={each.name: each.method for each in by_layer})
    failed = [layer for layer in report.layers if layer.problem]
    if failed and all(layer.idle for layer in failed):
        raise regrad.Unsupported(
            "compress_saved finds nothing to compress: these layers save no activation that it "
            "knows"
        )
    return record if report.ok else replace(record, status="wrong", reason=report.reason)


def as_checked(record: Record, rules: Rules, layers: Names, skips: bool = True) -> Attach:
    """Naming each layer's method keeps `auto` from measuring a choice that was never checked."""
    checked = [[name for name in names if name in record.methods] for names in layers]
    own = [
        regrad.SkipBackward(0) if isinstance(rule, regrad.SkipBackward) and not skips else rule
        for rule in map(bare, rules)
    ]
    pairs = list(zip(own, checked, strict=True))
    return partial(regrad.apply, rule=pairs, method=record.methods)


def compiled_problem(workload: Workload, attach: Attach) -> str | None:
    """`verify` replays each layer eagerly, so one compiled step is held against an eager one.

    The compiler rounds and draws differently, and a rule may jump at a near-tie. So only the
    parameters that get a finite gradient can be compared, and not the values.
    """

    def finite_gradients() -> set[str]:
        model = workload.model(attach)
        workload.first_batch().loss_of(model).backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {name for name, grad in grads.items() if grad.to_dense().isfinite().all()}

    with torch.compiler.set_stance("force_eager"):
        eager = finite_gradients()
    lost = eager - finite_gradients()
    return f"once compiled, {min(lost)} gets no finite gradient" if lost else None
