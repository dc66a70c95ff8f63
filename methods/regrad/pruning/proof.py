"""Before anything changes: does the cut model compute what the whole one does with those channels
silenced?

Both run on stand-ins in which every layer hands on noise in place of its output. Each layer's
wiring is so tested on its own: no zero weight, dead unit or blank example can hide a wrong
channel, and rounding errors do not add up with depth.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.pruning.cuts import (
    UNCUT,
    Cut,
    channel_dim,
    has_shared_slope,
    is_resizable,
    mixes_channels,
    without,
)
from regrad.pruning.dependency_groups import Removal, cuts_for
from regrad.pruning.stand_in import Inputs, run, stand_in
from regrad.pruning.surgery import resize
from regrad.verification.tolerance import tolerance


def prove(model: nn.Module, runs: Sequence[tuple[Inputs, bool]], removal: Removal) -> None:
    """Raise `Unsupported`, naming a layer to blame, unless the removal is right in every run."""

    def fault_of(groups: Sequence[Any]) -> str | None:
        cuts = cuts_for({group: removal[group] for group in groups})
        return next(filter(None, (_fault(model, *each, cuts) for each in runs)), None)

    suspects = list(removal)
    if (fault := fault_of(suspects)) is None:
        return
    while len(suspects) > 1:
        middle = len(suspects) // 2
        halves = suspects[:middle], suspects[middle:]
        guilty = next(((half, found) for half in halves if (found := fault_of(half))), None)
        if guilty is None:
            break
        suspects, fault = guilty
    raise Unsupported(
        f"the filters of layer {label(suspects[0].name)!r} cannot be removed: {fault}. The usual "
        "causes are a size written into `forward`, and code that shuffles, splits or mixes "
        "channels. Choose other layers with layers="
    )


class _Mismatch(Exception):
    pass


@torch.no_grad()
def _fault(model: nn.Module, inputs: Inputs, training: bool, cuts: Mapping[str, Cut]) -> str | None:
    script = _Script(cuts)
    try:
        wanted = _run(stand_in(model), inputs, training, script.silence, script.invent)
        smaller = stand_in(model)
        resize(smaller, [cuts])
        found = _run(smaller, inputs, training, script.check_input, script.replay)
        if len(found) != len(wanted) or not all(map(_close, found, wanted)):
            return "the model's output would change"
    except _Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # the model's own code, which may raise anything
        return f"the model would fail with {type(error).__name__}: {error}"
    return None


def _run(twin: nn.Module, inputs: Inputs, training: bool, before: Any, after: Any) -> list[Tensor]:
    def on_input(name: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (before(name, layer, args[0]), *args[1:]), kwargs
        key = next(iter(kwargs))
        return args, kwargs | {key: before(name, layer, kwargs[key])}

    for name, layer in twin.named_modules():
        if is_resizable(layer) and not has_shared_slope(layer):
            layer.register_forward_pre_hook(partial(on_input, name), with_kwargs=True)
            layer.register_forward_hook(partial(after, name))
    return run(twin, inputs, training)[0]


class _Script:
    """What each layer of the whole model read, computed and handed on, in the kept channels."""

    def __init__(self, cuts: Mapping[str, Cut]) -> None:
        self._cuts = cuts
        self._lines: dict[str, deque[Tensor]] = defaultdict(deque)
        self._calls = 0

    def silence(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        cut, dim = self._cuts.get(name, UNCUT), channel_dim(layer)
        removed = cut.removed_inputs if mixes_channels(layer) else cut.removed_outputs
        self._lines[name].append(without(x, dim, removed))
        return x.index_fill(dim, torch.tensor(removed, device=x.device), 0) if removed else x

    def invent(self, name: str, layer: nn.Module, args: object, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        self._calls += 1
        generator = torch.Generator(output.device).manual_seed(self._calls)
        noise = torch.empty_like(output)
        noise.copy_(torch.randn(noise.shape, generator=generator, device=noise.device))
        dim, removed = channel_dim(layer), self._cuts.get(name, UNCUT).removed_outputs
        self._lines[name] += [without(output, dim, removed), without(noise, dim, removed)]
        return noise

    def check_input(self, name: str, layer: nn.Module, x: Tensor) -> Tensor:
        if not self._lines[name] or not _close(x, self._lines[name].popleft()):
            raise _Mismatch(f"layer {label(name)!r} would get another input")
        return x

    def replay(self, name: str, layer: nn.Module, args: object, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        if not _close(output, self._lines[name].popleft()):
            raise _Mismatch(f"layer {label(name)!r} would compute another output")
        return self._lines[name].popleft()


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
