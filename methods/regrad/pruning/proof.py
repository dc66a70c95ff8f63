"""Does the cut model compute what the whole one does with those channels silenced?

Both run on stand-ins in which every layer hands on noise in place of its output. Each layer's
wiring is so tested on its own: no zero weight, dead unit or blank example can hide a wrong
channel, and rounding errors do not add up with depth. The whole model knows only the cuts, and
nothing of the graph or the surgery. Its removed channels are NaN, which shows wherever they leak.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.layers import child_name, label
from regrad.errors import Unsupported
from regrad.pruning.channels import (
    channel_dim,
    has_shared_slope,
    is_attention,
    is_resizable,
    mixes_channels,
    own_tensors,
)
from regrad.pruning.cuts import UNCUT, Cut
from regrad.pruning.lone_keys import SecondKey
from regrad.pruning.norms import OverKeptChannels
from regrad.pruning.stand_in import Inputs, run, stand_in
from regrad.pruning.surgery import check_cuts, resize
from regrad.verification.tolerance import tolerance


class Proof:
    """Tests cuts of one model, in each of its runs."""

    def __init__(self, model: nn.Module, runs: Sequence[tuple[Inputs, bool]]) -> None:
        self._model, self._runs = model, runs
        self._base = stand_in(model)
        self._faults: dict[frozenset[tuple[str, Cut]], str | None] = {frozenset(): None}
        for module in (module for module in self._base.modules() if not is_resizable(module)):
            for parameter in module.parameters(recurse=False):
                if parameter.squeeze().dim() == 1:  # a layer scale near 0 would hide its branch
                    _randomise(parameter)

    def fault(self, cuts: Mapping[str, Cut]) -> str | None:
        """What would go wrong, if anything."""
        if (key := frozenset(cuts.items())) not in self._faults:
            self._faults[key] = self._first_fault(cuts)
        return self._faults[key]

    @torch.no_grad()
    def _first_fault(self, cuts: Mapping[str, Cut]) -> str | None:
        try:
            check_cuts(self._model, cuts)
        except (Unsupported, ValueError) as error:
            return str(error)
        for name, cut in cuts.items():
            for each in cut.tensors:
                _randomise(own_tensors(self._base.get_submodule(name))[each.name])
        try:
            for inputs, training in self._runs:
                self._compare(inputs, training, cuts)
        except _Mismatch as mismatch:
            return f"{mismatch}, as when code mixes channels or picks them by position"
        except Exception as error:  # the model's own code, which may raise anything
            return (
                f"the model would fail with {type(error).__name__}: {error}. The usual cause is a "
                "size written into `forward`, or a tensor that the cut does not reach"
            )
        return None

    def _compare(self, inputs: Inputs, training: bool, cuts: Mapping[str, Cut]) -> None:
        log = _LayerLog(cuts)
        whole, smaller = (stand_in(self._base, same_weights=True) for _ in range(2))
        _silence_tensors(whole, cuts)
        _hook(whole, log.silence, log.hand_on_noise)
        wanted = run(whole, inputs, training, OverKeptChannels())
        resize(smaller, [cuts])
        _hook(smaller, log.check_input, log.replay)
        found = run(smaller, inputs, training, SecondKey())
        if len(found) != len(wanted) or not all(map(_close, found, wanted)):
            raise _Mismatch("the model's output would change")


class _Mismatch(Exception):
    pass


def _randomise(tensor: Tensor) -> None:
    if tensor.is_floating_point():  # positive, since it may be a variance
        generator = torch.Generator().manual_seed(tensor.numel())
        tensor.data = torch.empty_like(tensor).copy_(
            torch.rand(tensor.shape, generator=generator) + 0.5
        )


def _silence_tensors(whole: nn.Module, cuts: Mapping[str, Cut]) -> None:
    for name, cut in cuts.items():
        module: Any = whole.get_submodule(name)
        for each in cut.tensors:
            tensor = own_tensors(module)[each.name]
            tensor.data = _filled(tensor, each.dim, each.removed, torch.nan)
        if is_attention(module):  # no hook sees what its heads hand on
            weight = module.out_proj.weight
            weight.data = _filled(weight, 1, cut.removed_outputs, 0)


def _filled(x: Tensor, dim: int, indices: Sequence[int], value: float) -> Tensor:
    return x.index_fill(dim, torch.tensor(indices, device=x.device), value) if indices else x


def _kept(x: Tensor, dim: int, removed: Sequence[int]) -> Tensor:
    if not removed:
        return x.clone()
    stays = _filled(torch.ones(x.shape[dim], dtype=torch.bool, device=x.device), 0, removed, False)
    return x.index_select(dim, stays.nonzero()[:, 0])


def _hook(twin: nn.Module, before: Any, after: Any) -> None:
    def on_input(name: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        def seen(x: object) -> object:
            return before(name, layer, x) if isinstance(x, Tensor) else x

        count = 3 if is_attention(layer) else 1
        keys = ("query", "key", "value") if count == 3 else [] if args else list(kwargs)[:1]
        named = {key: seen(kwargs[key]) for key in keys if key in kwargs}
        return (*map(seen, args[:count]), *args[count:]), kwargs | named

    def on_output(name: str, layer: nn.Module, _: object, output: Any) -> Any:
        if is_attention(layer):
            return after(child_name(name, "out_proj"), layer, output[0]), *output[1:]
        return after(name, layer, output) if isinstance(output, Tensor) else output

    for name, layer in twin.named_modules():
        if is_resizable(layer) and not has_shared_slope(layer):
            layer.register_forward_pre_hook(partial(on_input, name), with_kwargs=True)
            layer.register_forward_hook(partial(on_output, name))


class _LayerLog:
    """What each layer of the whole model read, computed and handed on, in the kept channels."""

    def __init__(self, cuts: Mapping[str, Cut]) -> None:
        self._cuts = cuts
        self._tensors: dict[str, deque[Tensor]] = defaultdict(deque)
        self._calls = 0

    def silence(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        cut, dim = self._cuts.get(name, UNCUT), channel_dim(layer)
        removed = cut.removed_inputs if mixes_channels(layer) else cut.removed_outputs
        self._tensors[name].append(_kept(x, dim, removed))
        return _filled(x, dim, removed, 0)

    def hand_on_noise(self, name: str, layer: nn.Module, output: Tensor) -> Tensor:
        self._calls += 1
        generator = torch.Generator(output.device).manual_seed(self._calls)
        noise = torch.empty_like(output)
        noise.copy_(torch.randn(noise.shape, generator=generator, device=noise.device))
        dim, removed = channel_dim(layer), self._cuts.get(name, UNCUT).removed_outputs
        self._tensors[name] += [_kept(output, dim, removed), _kept(noise, dim, removed)]
        return noise.copy_(_filled(noise, dim, removed, torch.nan))

    def check_input(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        if not self._tensors[name] or not _close(x, self._tensors[name].popleft()):
            raise _Mismatch(f"layer {label(name)!r} would get another input")
        return x

    def replay(self, name: str, layer: nn.Module, output: Tensor) -> Tensor:
        if not _close(output, self._tensors[name].popleft()):
            raise _Mismatch(f"layer {label(name)!r} would compute another output")
        return torch.empty_like(output).copy_(self._tensors[name].popleft())


def _close(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    if torch.equal(found, wanted):
        return True
    if not wanted.is_floating_point() or not torch.equal(found.isfinite(), wanted.isfinite()):
        return False
    # On the CPU, since some devices have no float64.
    distance, size = (t.cpu().double().nan_to_num(0, 0, 0).norm() for t in (found - wanted, wanted))
    return bool(distance <= tolerance(wanted.dtype, wanted.device) * size)
