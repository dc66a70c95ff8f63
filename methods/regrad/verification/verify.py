"""`verify`: does the method compute the rule, and how far is the rule from the true gradient?"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.copies import copy_of_rule, independent_copy, same_randomness
from regrad.core.layers import Layers, select_layers
from regrad.errors import BrokenRule
from regrad.rules import SkipBackward
from regrad.rules.base import Rule
from regrad.runtime.applying import RuleList, apply, entries_of
from regrad.runtime.list_handle import ListHandle
from regrad.runtime.unreached import used_without_call
from regrad.verification.checks import is_custom, what_is_checked
from regrad.verification.distance import distance, whole_cosine
from regrad.verification.report import Finding, LayerCheck, Report
from regrad.verification.rule_lists import check_rules
from regrad.verification.steps import Steps

_MISSED = "the model uses its weight without the rule"


@torch.inference_mode(False)
@torch.enable_grad()
def verify(
    model: nn.Module,
    rule: Rule | RuleList,
    x: Any,
    layers: Layers = None,
    method: str | Mapping[str, str] = "auto",
    loss: Callable[[Any], Tensor] | None = None,
    forward: Callable[..., Any] | None = None,
) -> Report:
    """Check a rule on a model, layer by layer, against dense autograd in float64.

    It works on copies, so the model, its other rules and the random state are left alone. Call it
    before `fully_shard`. On a device without float64, such as MPS, the reference runs on the CPU.

    Args:
        model: The model.
        rule: The rule to check, or a list as for `apply`.
        x: One input, or a tuple of inputs.
        layers: As for `apply`.
        method: As for `apply`.
        loss: Maps the model's output to a scalar. The default is a fixed random projection.
        forward: Runs as `forward(model, *x)` in place of `model(*x)`, on a copy of the model that
            it is given. It may return the loss, as a training step `loss(model, batch)` does.

    Returns:
        Whether the method computes the rule, and how far the rule is from the dense gradient.
        A wrong result makes `report.ok` false, and raises nothing.

    Raises:
        Unsupported: A layer or the method cannot take the rule.
        ValueError: Nothing needs a gradient, or `layers` matches nothing.
        TypeError: The output holds no floating-point tensor, and no `loss` is given.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        >>> report = regrad.verify(model, regrad.TopK(k=1), torch.randn(16, 8))
        >>> report.ok, report.far_from_dense
        (True, True)

    What passes:
        - The relative L2 error may be 1e-12 in float64, 1e-5 in float32, 2e-3 in TF32 and float16,
          and 1.6e-2 in bfloat16. NaN never passes, and behind a `Stop` only None does.
        - Where terms cancel to under a tenth of the sum of their magnitudes, as for a bias before
          batch norm, an error of 1e-5 of that sum passes too (1e-12 in float64). In a module that
          is not linear, its largest gradient stands in for that sum.
        - Where torch's own op misses the limit, as in long sums over flat images, a result passes
          if it is within the limit of torch's or, while torch is off by at most 1e-3, at most
          twice as far off. `LayerCheck.torch_error` then has torch's error.
        - A random rule is also drawn 32 times on each layer. It fails if entries are kept more or
          less often than their probabilities say, by 7 standard errors.
        - In bfloat16, `Int8`'s dL/dx and dL/dW may be off by only one rounding to that dtype.
        - A layer whose weight was used without the rule fails. Of a module with several outputs,
          the first is followed.
        - Each rule of a list is checked on the tensors that it meets among the others. Rules that
          share a layer are then checked together, and so is a rule that reads a compressed input.

    A rule of your own:
        - A `BackwardRule` or `EditRule` runs as a copy, so its state is left alone too. A function
          that you hand to `Transform` or `Mask` is called as it is.
        - A gradient of the wrong shape or dtype fails, and so does an input changed in place.
        - The claim "exact" is held to the limits above, in each of 16 draws.
        - For "unbiased", each layer is drawn at least 16 times on its first few examples. The claim
          fails if, after 1,024 draws, the mean is 7 standard errors from the dense gradient, along
          that gradient or along the earlier errors. A bias far below the rule's noise can pass,
          and a rule whose mean rests on events rarer than one draw in a hundred can fail.
        - Without a claim, a copy of the rule runs in float32 and float64, with the same random
          numbers and discrete choices. They may differ by 1e-3, and are not compared if it
          cannot run in both or does not repeat itself. **No more is checked.**
    """
    entries = [
        (copy_of_rule(each) if is_custom(each) else each, list(chosen))
        for each, chosen in entries_of(rule, model, layers)
    ]
    if not entries:
        raise ValueError("the list holds no rule to check")
    names = list({name: None for _, chosen in entries for name in chosen})
    steps = Steps(x if isinstance(x, tuple) else (x,), forward, loss, names)
    ruled = independent_copy(model)
    with apply(ruled, entries, method=method) as handle:
        assert isinstance(handle, ListHandle)
        dense = steps.take(independent_copy(model))
        alternating = steps.alternating(independent_copy(model), dense)
        skips = any(isinstance(each, SkipBackward) for each, _ in entries)
        take = partial(steps.take, ruled, skips=skips)
        try:
            ours, found, bypassed, ops = check_rules(handle.parts, take, dense)
        except BrokenRule as broken:  # it ends the step, so nothing else can be checked
            method = handle.methods.get(broken.layer, "-")
            check = LayerCheck(broken.layer, method, math.inf, broken.fault, None, None, None, None)
            return Report([check], [])
    missed = _used_without_rule(model, bypassed, steps)
    found |= dict.fromkeys(missed, Finding("-", math.inf, _MISSED))
    bypassed = [name for name in bypassed if name not in missed]
    taken = ours, dense, alternating
    checks = [
        LayerCheck(
            name, **finding._asdict(), **distance(*(s.by_layer[name] for s in taken))._asdict()
        )
        for name, finding in found.items()
    ]
    checked = tuple(what_is_checked(each) for each, _ in entries)
    return Report(checks, bypassed, whole_cosine(ours, dense), ops, checked)


def _used_without_rule(model: nn.Module, idle: list[str], steps: Steps) -> list[str]:
    """Of the layers that the rule never met, those that the output depends on, even if frozen."""
    if not idle:
        return []
    layers = select_layers(model := independent_copy(model), idle)
    for parameter in (p for layer in layers.values() for p in layer.parameters()):
        parameter.requires_grad_(parameter.is_floating_point())
    with same_randomness():
        return used_without_call(model, layers, steps.output(model))
