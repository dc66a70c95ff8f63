"""After each step of an optimizer, put the entries that a `Mask` zeroes back as they were."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from regrad._torch.optimizer_steps import StepObserver, check_optimizer, parameters_of, watch
from regrad.core.layers import label, own_parameter
from regrad.core.sharding import in_process_group, is_sharded, local_shard, local_shard_like
from regrad.core.tensors import expands
from regrad.errors import Unsupported
from regrad.rules.base import Rule
from regrad.rules.mask import Mask
from regrad.runtime.masked_nodes import by_node, entries_of

_HELD = {"weight_grad": ("weight",), "bias_grad": ("bias",), "grad_output": ("weight", "bias")}


@dataclass
class _Zeroed:
    """Where a layer's masks were zero, over the calls that lead up to one step."""

    always: Tensor
    ever: Tensor
    stepped: bool = False


class _Target(NamedTuple):
    name: str
    parameter: Tensor


class Hold(StepObserver):
    """Parameters are looked up at each step, since pruning or loading may have replaced them."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.paused = False
        self._layers = layers
        self._asked = False  # by `handle.hold`
        self._rule: Mask | None = None
        self._zeroed: dict[str, _Zeroed] = {}
        self._shards: WeakValueDictionary[tuple[str, str], Tensor] = WeakValueDictionary()

    def add(self, optimizer: Optimizer, rule: Rule) -> None:
        check_optimizer("hold", optimizer)
        if not isinstance(rule, Mask) or rule.on not in _HELD or not self._whole_nodes(rule):
            raise ValueError(
                "hold needs a Mask on 'weight_grad' or 'bias_grad', or one of whole nodes on "
                f"'grad_output', not {rule}"
            )
        if not list(self._targets([optimizer], rule)):
            held = " or ".join(_HELD[rule.on])
            raise ValueError(f"the optimizer updates no {held} of the masked layers")
        watch(optimizer)
        self._asked = True

    def follow(self, rule: Rule) -> Rule:
        """Hold by this rule from now on. Returns what the layers are to run in its place."""
        if not isinstance(rule, Mask) or not self._holds(rule):
            self.remove()
            return rule
        if rule is not self._rule:
            self._zeroed.clear()
        self._rule = rule
        self.attach()
        for name, tensor in product(self._layers, _HELD[rule.on]):
            self._parameter(name, tensor)  # notes a shard, while it is in its place
        return rule.watched(partial(self._note, rule))

    def remove(self) -> None:
        self._rule = None
        self._zeroed.clear()
        super().remove()

    def before_writes(self, optimizers: list[Any]) -> Callable[[], None] | None:
        rule = self._rule
        if rule is None or self.paused:
            return None
        saved = [
            (parameter, held, local_shard(parameter).clone())
            for name, parameter in self._targets(optimizers, rule)
            if (held := self._held(rule, name, parameter)) is not None
        ]

        def restore() -> None:
            for parameter, held, values in saved:
                # Through `.data`: if the optimizer wrote nothing, a waiting graph stays valid.
                now = local_shard(parameter.data)
                now.copy_(values.where(held, now))

        return restore

    def after_step(self, stepped: list[Any]) -> None:
        if self._rule is not None and not self.paused:
            for name, _ in self._targets(stepped, self._rule):
                if name in self._zeroed:
                    self._zeroed[name].stepped = True

    def _holds(self, rule: Mask) -> bool:
        by_default = rule.hold and rule.is_fixed and rule.on != "grad_output"
        return rule.on in _HELD and (self._asked or by_default)

    def _whole_nodes(self, rule: Mask) -> bool:
        for name, layer in self._layers.items() if rule.on == "grad_output" else ():
            mask = rule.fixed_for(name)
            zero = by_node(name, layer, (torch.zeros(()) if mask is None else mask) == 0)
            if (zero.any(1) != zero.all(1)).any():
                return False
        return True

    def _targets(self, optimizers: list[Any], rule: Mask) -> Iterator[_Target]:
        stepped = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
        for name, layer in self._layers.items():
            if rule.is_fixed and rule.fixed_for(name) is None:
                continue
            for tensor in _HELD[rule.on]:
                parameter = self._parameter(name, tensor)
                if parameter is None and not stepped.isdisjoint(map(id, _sources(layer, tensor))):
                    raise Unsupported(
                        f"layer {label(name)!r}: its {tensor} is computed from other parameters, "
                        "so single entries cannot be held. Mask(..., hold=False), without "
                        "handle.hold, masks the gradient alone"
                    )
                if parameter is not None and id(parameter) in stepped:
                    _refuse_ranks_that_differ(rule)
                    yield _Target(name, parameter)

    def _parameter(self, name: str, tensor: str) -> Tensor | None:
        """What an optimizer would step, entry for entry, to change the layer's weight or bias."""
        layer = self._layers[name]
        pruned = f"{tensor}_mask" in layer._buffers  # by torch.nn.utils.prune
        parameter = own_parameter(layer, f"{tensor}_orig" if pruned else tensor)
        if parameter is not None and is_sharded(parameter):
            self._shards[name, tensor] = parameter
        # After a forward pass, FSDP2 may leave a gathered copy in the place of the shard.
        return self._shards.get((name, tensor), parameter)

    def _zero(self, rule: Mask, name: str, mask: Tensor) -> Tensor:
        zero = mask == 0
        return by_node(name, self._layers[name], zero).all(1) if rule.on == "grad_output" else zero

    def _note(self, rule: Mask, name: str, mask: Tensor) -> None:
        if rule is not self._rule:  # swapped since the forward pass
            return
        zero, so_far = self._zero(rule, name, mask), self._zeroed.get(name)
        if so_far is None or so_far.stepped or not _broadcast(so_far.ever, zero):
            self._zeroed[name] = _Zeroed(zero, zero)
        else:
            self._zeroed[name] = _Zeroed(so_far.always & zero, so_far.ever | zero)

    def _held(self, rule: Mask, name: str, parameter: Tensor) -> Tensor | None:
        """By the masks that the gradient was made with: a tensor may have been refilled since."""
        if nn.parameter.is_lazy(parameter):
            return None
        zeroed, fixed = self._zeroed.get(name), rule.fixed_for(name)
        if fixed is not None and (zeroed is None or zeroed.stepped):
            if rule.on != "grad_output":
                rule.check_fits(name, fixed, parameter, placed=False)
            zero = self._zero(rule, name, fixed).to(parameter.device)
            zeroed = _Zeroed(zero, zero)
        if zeroed is None:
            return None
        always, ever = zeroed.always, zeroed.ever
        if rule.on == "grad_output":
            always, ever = (entries_of(z, self._layers[name], parameter) for z in (always, ever))
        fits = expands(ever.shape, parameter.shape)  # unless pruned since, and the gradient with it
        if parameter.grad is None or (fits and zeroed.always is zeroed.ever):
            return local_shard_like(always, parameter) if fits else None
        unreached = local_shard(parameter.grad).to_dense() == 0
        if not fits:
            return unreached
        # A batch that let an entry through may have been thrown away, as GradScaler does.
        return local_shard_like(always, parameter) | (local_shard_like(ever, parameter) & unreached)


def _sources(layer: nn.Module, tensor: str) -> list[nn.Parameter]:
    """The parameters from which a parametrisation, or an older hook, computes the tensor."""
    if parametrize.is_parametrized(layer, tensor):
        return list(layer.get_submodule(f"parametrizations.{tensor}").parameters())
    return [p for name, p in layer.named_parameters(recurse=False) if name.startswith(f"{tensor}_")]


def _broadcast(one: Tensor, other: Tensor) -> bool:
    pairs = zip(reversed(one.shape), reversed(other.shape), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)


def _refuse_ranks_that_differ(rule: Mask) -> None:
    if in_process_group() and distributed.get_world_size() > 1 and not rule.is_fixed:
        raise Unsupported(
            "hold cannot follow a mask function in distributed training: the ranks may get "
            "different masks, and their weights would drift apart. Give the mask as a tensor"
        )
