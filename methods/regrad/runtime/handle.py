"""`apply`, and the handle that it returns."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Self

from torch import nn
from torch.optim import Optimizer

from regrad._torch.optimizer_steps import AfterSteps, check_optimizer
from regrad.core.layers import Layers, is_linear_layer, label
from regrad.core.table import table
from regrad.errors import Unsupported, near
from regrad.methods import method_names
from regrad.methods.auto import Choice
from regrad.rules import Sample, TopK
from regrad.rules.base import Rule, check_choice
from regrad.runtime.attachment import Attachment
from regrad.runtime.hold import Hold
from regrad.runtime.kind import BlockKind, Group, Request, kind_of
from regrad.runtime.placement import Placement


def apply(
    model: nn.Module, rule: Rule, layers: Layers = None, method: str | Mapping[str, str] = "auto"
) -> "Handle":
    """Change the backward pass of `layers` by `rule`, until the handle is removed.

    `layers` is a glob on module names, a module type, `fn(name, module) -> bool`, a list of those,
    or None for every Linear layer and convolution (for `CompressSaved`, the whole model). `method`
    is one name, or a dict by layer name such as an earlier `handle.methods`. If any layer is
    refused, the model is left as it was.
    """
    chosen = layers_for(rule, model, layers)
    by_layer = dict(method) if isinstance(method, Mapping) else dict.fromkeys(chosen, method)
    for name, asked in by_layer.items():
        if name not in chosen:
            raise ValueError(f"method names {name!r}, not a chosen layer. {near(name, chosen)}")
        check_choice("method", asked, method_names())
    return Handle(model, chosen, rule, {name: by_layer.get(name, "auto") for name in chosen})


def layers_for(rule: Rule, model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
    return kind_of(rule).select_layers(rule, model, layers)


class Handle:
    """A rule on some layers. Print it to see each layer's method; `with` removes it at the end.

    A forward pass takes the rule as it stands then, and keeps it for its backward pass.
    """

    def __init__(
        self, model: nn.Module, layers: dict[str, nn.Module], rule: Rule, asked: dict[str, str]
    ) -> None:
        self._layers, self._asked = layers, asked
        self._placement = Placement(self, model, layers, self._renew)
        self._paused = self._removed = False
        self._hold = Hold(layers)
        # On a block, another rule would act on the block's output and miss the layers inside.
        whole = isinstance(kind_of(rule), BlockKind) and not all(
            map(is_linear_layer, layers.values())
        )
        self._for_blocks = type(rule) if whole else None
        self._schedule: AfterSteps | None = None
        self.rule = rule

    @property
    def rule(self) -> Rule:
        """Assign another rule to swap it on every layer, or on none if one refuses."""
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._check_attached()
        kind = kind_of(rule)
        rule.check_names(self._layers)
        for name, layer in self._layers.items():
            rule.check_layer(name, layer)
        if self._for_blocks and not isinstance(kind, BlockKind):
            raise Unsupported(
                f"this handle covers whole modules, for {self._for_blocks.__name__}. "
                f"{type(rule).__name__} chooses other layers: remove the handle, and call "
                "regrad.apply again"
            )
        group = Group(rule, self._layers, self._asked)
        _ = group.shared  # what does not fit is refused now

        def request_for(name: str) -> Request:
            return replace(group.request(name, self._asked[name]), paused=self._paused)

        watched = cache(partial(self._hold.follow, rule))
        for caveat in {rule.caveat(layer) for layer in self._layers.values()} - {None}:
            warnings.warn(f"{rule}: {caveat}", RuntimeWarning, stacklevel=4)
        self._placement.set(request_for, lambda request: replace(request, rule=watched()))
        self._rule: Rule = rule
        self._group = group

    @property
    def methods(self) -> dict[str, str]:
        """Each layer's method. `auto` chooses again for a new shape, dtype or device."""
        return {name: choice.method for name, choice in self._choices().items()}

    @property
    def paused(self) -> bool:
        return self._paused

    def pause(self) -> None:
        """Run the stock backward pass until `resume`."""
        self._set_paused(True)

    def resume(self) -> None:
        self._set_paused(False)

    def hold(self, optimizer: Optimizer) -> None:
        """Keep the entries that this handle's `Mask` zeroes bit-identical through `optimizer.step`.

        For a mask function, or a mask of whole nodes on dL/dy: a fixed mask on a parameter's
        gradient holds by itself. It lasts until `remove`, but for pauses.
        """
        self._check_attached()
        self._hold.add(optimizer, self._rule)
        self._placement.update(rule=self._hold.follow(self._rule))

    def schedule(
        self, optimizer: Optimizer, rule_at: Callable[[int], Rule | None], start: int = 0
    ) -> None:
        """Use `rule_at(step)` now and after each step of the optimizer; None pauses the handle.

        Steps count from `start`. It lasts until `remove` or the next schedule.
        """
        self._check_attached()
        check_optimizer("schedule", optimizer)
        steps = count(start)

        def advance() -> None:
            rule = rule_at(next(steps))
            # Only these two are sure to hold no tensor, and so to compare by their settings.
            same = rule is self._rule or (isinstance(rule, TopK | Sample) and rule == self._rule)
            if rule is not None and not same:
                self.rule = rule
            if self._paused != (rule is None):
                self._set_paused(rule is None)

        advance()
        self._end_schedule()
        self._schedule = AfterSteps(optimizer, advance)

    def remove(self) -> None:
        """Take the rule off. Doing so twice is harmless."""
        if not self._removed:
            self._removed = True
            self._hold.remove()
            self._end_schedule()
            self._placement.remove()

    def __enter__(self) -> Self:
        self._check_attached()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, object]:
        # A handle that is copied with its model is not the copy's.
        dropped = dict.fromkeys(("_placement", "_hold", "_schedule", "_group"))
        return vars(self) | dropped | {"_layers": {}, "_removed": True}

    def __repr__(self) -> str:
        state = " (removed)" if self._removed else " (paused)" if self._paused else ""
        # Once the model has run, a layer that was never called is one that the rule has missed.
        called = {name for name, attachment in self._attachments.items() if attachment.called}
        rows = [
            (label(name), *(choice if name in called or not called else ("-", "never called")))
            for name, choice in self._choices().items()
        ]
        return f"{self._rule}{state}\n{table(('layer', 'method', 'why'), rows)}"

    def _end_schedule(self) -> None:
        if self._schedule is not None:
            self._schedule.remove()

    def _choices(self) -> dict[str, Choice]:
        found = {name: self._choice(name) for name in self._attachments}
        return {name: choice for name, choice in found.items() if choice}

    def _choice(self, name: str) -> Choice | None:
        kind = self._group.kind
        if isinstance(kind, BlockKind):
            return kind.choice(self._group, name)
        return self._attachments[name].runner.choice

    def _set_paused(self, paused: bool) -> None:
        self._check_attached()
        self._paused = self._hold.paused = paused
        self._placement.update(paused=paused)

    @property
    def _attachments(self) -> dict[str, Attachment]:
        return self._placement.attachments if self._layers else {}

    def _renew(self) -> None:
        self.rule = self._rule

    def _check_attached(self) -> None:
        if self._removed:
            raise RuntimeError("this handle was removed; call regrad.apply again")
