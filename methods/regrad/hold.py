"""`handle.hold`: after each step of an optimizer, put the masked entries back as they were."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from regrad.errors import Unsupported
from regrad.layers import label
from regrad.rules.base import GRADIENTS, Rule
from regrad.rules.mask import Mask
from regrad.steps import once_a_step


@dataclass
class _Zeroed:
    """Where a function's masks were zero, over the calls that lead up to one step."""

    always: Tensor
    ever: Tensor
    stepped: bool = False


class _Before(NamedTuple):
    name: str
    parameter: nn.Parameter
    values: Tensor


class Hold:
    """Parameters are looked up at each step, since pruning or loading may have replaced them."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.paused = False
        self._layers = layers
        self._rule: Mask | None = None
        self._hooks: list[RemovableHandle] = []
        self._zeroed: dict[str, _Zeroed] = {}
        self._before: list[_Before] = []

    def add(self, optimizer: Optimizer, rule: Rule) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"hold takes a torch.optim.Optimizer, not {type(optimizer).__name__}")
        if (mask := _on_parameter(rule)) is None:
            raise ValueError(f"hold needs a Mask on 'weight_grad' or 'bias_grad', not {rule}")
        if not self._stepped_by(optimizer, mask):
            raise ValueError(f"the optimizer updates no {GRADIENTS[mask.on]} of the masked layers")
        self._hooks += [
            optimizer.register_step_pre_hook(once_a_step(self._save)),
            optimizer.register_step_post_hook(once_a_step(lambda _: self.restore())),
        ]

    def follow(self, rule: Rule) -> Rule:
        """Hold by this rule from now on. Returns what the layers are to run in its place."""
        self._zeroed.clear()
        self._rule = _on_parameter(rule) if self._hooks else None
        return self._rule.watched(self._note) if self._rule else rule

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._zeroed.clear()

    def _stepped_by(self, optimizer: Optimizer, rule: Mask) -> dict[str, nn.Parameter]:
        several = distributed.is_available() and distributed.is_initialized()
        if several and distributed.get_world_size() > 1 and not isinstance(rule.mask, Tensor):
            raise Unsupported(
                "hold cannot follow a mask function in distributed training: the ranks may get "
                "different masks, and their weights would drift apart. Give the mask as a tensor"
            )
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        tensor, found = GRADIENTS[rule.on], {}
        for name, layer in self._layers.items():
            if tensor not in layer._parameters:
                raise Unsupported(
                    f"layer {label(name)!r}: its {tensor} is computed from other parameters, so "
                    "single entries cannot be held"
                )
            if (parameter := layer._parameters[tensor]) is not None and id(parameter) in stepped:
                found[name] = parameter
        return found

    def _note(self, name: str, mask: Tensor) -> None:
        if self._rule is None:  # swapped since the forward pass
            return
        parameter = getattr(self._layers[name], GRADIENTS[self._rule.on])
        self._rule.check_fits(name, mask, parameter)
        zero, so_far = (mask == 0).expand_as(parameter), self._zeroed.get(name)
        if so_far is None or so_far.stepped or so_far.ever.shape != zero.shape:
            self._zeroed[name] = _Zeroed(zero, zero)
        else:
            self._zeroed[name] = _Zeroed(so_far.always & zero, so_far.ever | zero)

    def _save(self, optimizer: Optimizer) -> None:
        # Whole tensors: a closure runs the backward pass, and so makes the masks, after this.
        self._before = []
        if self._rule is None or self.paused:
            return
        for name, parameter in self._stepped_by(optimizer, self._rule).items():
            if isinstance(self._rule.mask, Tensor):
                self._rule.check_fits(name, self._rule.mask, parameter)
            self._before.append(_Before(name, parameter, parameter.detach().clone()))

    @torch.no_grad()
    def restore(self) -> None:
        """End the step that is under way, if one is."""
        for name, parameter, values in self._before:
            if (held := self._held(name, parameter)) is not None:
                parameter.copy_(values.where(held, parameter))
        self._before = []

    def _held(self, name: str, parameter: nn.Parameter) -> Tensor | None:
        if self._rule and isinstance(self._rule.mask, Tensor):
            return self._rule.mask == 0
        zeroed = self._zeroed.get(name)
        if zeroed is None:
            return None
        if zeroed.ever.shape != parameter.shape:  # pruned since backward, and the gradient with it
            return None if parameter.grad is None else parameter.grad.to_dense() == 0
        zeroed.stepped = True
        if parameter.grad is None:
            return zeroed.always
        # A batch that let an entry through may have been thrown away, as GradScaler does.
        return zeroed.always | (zeroed.ever & (parameter.grad.to_dense() == 0))


def _on_parameter(rule: Rule) -> Mask | None:
    return rule if isinstance(rule, Mask) and rule.on in ("weight_grad", "bias_grad") else None
