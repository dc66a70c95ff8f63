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
    """Put a rule on some layers of a model, until the handle is removed.

    The parameters, the `state_dict` keys and the signature of `forward` stay as they are. A rule's
    randomness follows `torch.manual_seed`.

    Args:
        model: The model, which is changed in place.
        rule: What changes in the backward pass, such as `TopK(keep=0.05)`.
        layers: A name, glob, type, function or list of those; see `select_layers`. None means
            every Linear layer and convolution, or for `CompressSaved` the whole model.
        method: One of `method_names()`, or a dict by layer name such as an earlier
            `handle.methods`. A method that you name is never replaced by another.

    Returns:
        A handle that swaps, pauses and removes the rule, and works in a `with` block.

    Raises:
        Unsupported: A layer or the method cannot take the rule. After any error, the model is as
            it was.
        ValueError: `layers` matches nothing, or `method` names an unknown method or layer.
        TypeError: `rule` is not a rule, or `model` is not a module.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 1))
        >>> with regrad.apply(model, regrad.TopK(keep=0.2), layers="0"):
        ...     model(torch.randn(1, 4)).backward()
        >>> model[0].bias.grad.count_nonzero()
        tensor(2)

    Copies:
        A copy (`copy.deepcopy`, `torch.save`) computes what the original does. It carries
        `StraightThrough` and `PrunedWeights(passes="both")` until `apply` puts a rule on that
        layer of the copy, and no rule that changes only the backward pass. Saving needs a function
        that can be pickled, so no lambda. The copy has no handle, so its rule does not follow a
        layer that is replaced, as by `quantize_dynamic`.

    Unusual layers:
        - The rule applies to each call on its own, with in-place ops after the layer, frozen
          tensors and parametrised weights. It applies to a module that changes its input in
          place, even if the caller ignores the result.
        - A subclass's own `forward` runs. `TopK` and `Sample` act on what it returns, through
          `hooks`, which there refuses `weight_keep` and an exact dL/db. `PrunedWeights` acts where
          it passes `self.weight` to `F.linear` or a convolution, and is refused if it never does.
        - A Linear layer takes the rows of a jagged nested tensor as examples.
        - `torch.nn.utils.prune` on attention's projections raises.

    Weights used outside their layer:
        - A parent may read `layer.weight` in `forward`, or in a method that is given a tensor,
          such as `training_step`. `F.linear`, `x @ W.T`, `W @ x` or a convolution with it, or with
          a slice of it, counts as a call of the layer. In attention, such a call sees torch's
          order (sequence, batch, features).
        - Any other op on the data gets the rules on the weight and bias. Other rules raise, unless
          the op is no product and the layer is called too.
        - What a parent computes from parameters alone, such as a penalty or an average, sees the
          stored weight.
        - Weights of several layers that are joined into one map, as by `cat`, raise unless the
          layers are also called in that pass.
        - If a weight is fetched by `parameters()` or handed to an `autograd.Function`, the first
          training pass raises and `verify` fails. Code outside the model's methods, and another
          layer that shares the weight, do not count as uses of the layer.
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
    """A rule on some layers, as `apply` returns it. A `with` block removes the rule at its end.

    Print it to see each layer's method and the reason. A backward pass uses the rule that its
    forward pass had, also under checkpointing. Changing a removed handle raises a `RuntimeError`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2))
        >>> handle = regrad.apply(model, regrad.TopK(k=1), method="hooks")
        >>> handle.rule = regrad.Stop(on="weight")
        >>> handle.pause()
        >>> print(handle)
        Stop(on='weight') (paused)
        layer  method  why
        0      hooks   asked for by name
        >>> handle.remove()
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
        self._set_rule(rule)

    @property
    def rule(self) -> Rule:
        """The current rule. Assign another to swap it on every layer, or on none if one refuses.

        `CompressSaved` can give way to another kind of rule only if the handle covers nothing but
        Linear layers and convolutions.
        """
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._check_attached()
        self._placement.follow(partial(self._set_rule, rule))

    def _set_rule(self, rule: Rule) -> None:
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
        """Whether the rule is paused."""
        return self._paused

    def pause(self) -> None:
        """Run the stock backward pass until `resume`."""
        self._set_paused(True)

    def resume(self) -> None:
        """Apply the rule again after `pause`."""
        self._set_paused(False)

    def hold(self, optimizer: Optimizer) -> None:
        """Keep the entries that this handle's `Mask` zeroes bit-identical through each step.

        Use it for a mask function, or a mask of whole nodes on dL/dy, which holds their weights
        and biases. A fixed mask on a parameter's gradient holds by itself.

        An entry is put back if every call since the last step masked it, also in a weight that
        another layer shares. The optimizer's state is left to evolve. Holding follows a swapped
        rule, rests during a pause, ends with `remove`, and works under FSDP2. A parametrised
        weight is refused, and so is a mask function in distributed training, where ranks could
        hold different entries.

        Args:
            optimizer: The optimizer, or a wrapper of one.

        Raises:
            ValueError: The rule is no such mask, or the optimizer updates no masked parameter.
        """
        self._check_attached()
        self._hold.add(optimizer, self._rule)
        self._placement.update(rule=self._hold.follow(self._rule))

    def schedule(
        self, optimizer: Optimizer, rule_at: Callable[[int], Rule | None], start: int = 0
    ) -> None:
        """Change the rule as training goes, until `remove` or the next schedule.

        `torch.compile` compiles again for each new rule, so change it seldom there.

        Args:
            optimizer: The optimizer whose steps count, or a wrapper such as Lookahead or
                accelerate's. A step that the wrapper or a `GradScaler` skips does not count.
            rule_at: Gives the rule for a step, or None to pause. It is called with `start` at
                once, and with the next number after each `optimizer.step()`.
            start: The number of the first step, for a run that resumes.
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
        if not paused:
            self._placement.follow(self._renew, only_if_moved=True)
        self._paused = self._hold.paused = paused
        self._placement.update(paused=paused)

    @property
    def _attachments(self) -> dict[str, Attachment]:
        return self._placement.attachments if self._layers else {}

    def _renew(self) -> None:
        self._set_rule(self._rule)

    def _check_attached(self) -> None:
        if self._removed:
            raise RuntimeError("this handle was removed; call regrad.apply again")
