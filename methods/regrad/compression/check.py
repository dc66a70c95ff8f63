"""CompressSaved against float64 dense autograd on the decoded tensors, op by op."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from regrad.compression.graph import Node
from regrad.compression.packed import Packed
from regrad.compression.rounding_check import storage_problem
from regrad.compression.rule import CompressSaved
from regrad.compression.saved import Saved
from regrad.core.copies import same_randomness
from regrad.kernels.packing import stock
from regrad.methods import own_backward
from regrad.runtime.handle import Handle
from regrad.verification.checks import CHECKS, Checked
from regrad.verification.distance import Step
from regrad.verification.operands import Operands, has_float64
from regrad.verification.report import Finding
from regrad.verification.tolerance import judge, relative_error, tolerance

Grads = Sequence[Tensor | None]


@CHECKS.register(CompressSaved)
def check_compression(handle: Handle, step: Callable[[], Step], dense: Step) -> Checked:
    compressor = handle._group.shared
    with ExitStack() as hooks:
        compressor.witness = witness = _Witness(hooks)
        ours = step()
    # On a GPU, two dense passes may differ too.
    pairs = [(a, b) for a, b in zip(ours.outputs, dense.outputs, strict=True) if a.is_cpu]
    exact = all(((a == b) | (a != a) & (b != b)).all() for a, b in pairs)
    overall = "" if exact else "the output is not the dense one"
    if not witness.errors and compressor.codec:
        overall = overall or "nothing was compressed: no op that the rule knows saved an activation"
    bypassed = [name for name, attachment in handle._attachments.items() if not attachment.called]
    found = {
        name: Finding(
            method,
            witness.errors[name],
            witness.problems.get(name, overall),
            witness.torch_errors[name],
        )
        for name, method in handle.methods.items()
        if name not in bypassed
    }
    return Checked(ours, found, bypassed)


class _Witness:
    """Runs each node that holds a packed tensor a second time, on the same incoming gradient.

    That run is torch's own backward op in float64. It reads the original where the packing claims
    to lose nothing, and elsewhere the whole tensor as stock ops decode it. The node of a layer
    with another rule has no stock op, so it runs again itself, on the same random numbers.
    """

    def __init__(self, hooks: ExitStack) -> None:
        self.errors: dict[str, float] = defaultdict(float)  # by layer, as are the problems
        self.torch_errors: dict[str, float] = defaultdict(float)
        self.problems: dict[str, str] = {}
        self._hooks = hooks
        self._watched: set[Node] = set()
        self._sources: WeakKeyDictionary[Saved, Tensor | Packed] = WeakKeyDictionary()
        self._unpacked: WeakKeyDictionary[Saved, Tensor] = WeakKeyDictionary()
        self._of: Operands | None = None
        self._rewind: Callable[[], None] = lambda: None

    def packed(self, node: Node, saved: Saved, original: Tensor, lossless: bool) -> None:
        packed = saved.packed
        assert packed
        if not lossless and packed not in (s for s in self._sources.values() if type(s) is Packed):
            self._note(saved.layer, node.name(), storage_problem(packed, original))
        self.errors.setdefault(saved.layer, 0.0)
        self._sources[saved] = original if lossless else packed
        if node not in self._watched:
            self._watched.add(node)
            check = self._check
            if node.name() == own_backward.NODE_NAME:
                check = self._check_rule
                self._hooks.enter_context(node.register_prehook(self._note_randomness))
            self._hooks.enter_context(node.register_hook(partial(check, node, saved.layer)))

    def unpack(self, saved: Saved) -> Tensor:
        if self._of is None:
            self._unpacked[saved] = tensor = saved.unpack()
            return tensor
        source = self._sources[saved] if saved.shrunk else self._unpacked[saved]
        if isinstance(source, Packed):
            packed = replace(source, kernels=stock)
            if self._of is not Operands.STOCK and has_float64(source.device):
                packed = replace(packed, dtype=torch.float64)
            source = saved.as_saved(packed.decode())
        return self._of(source)

    def _check(self, node: Node, layer: str, found: Grads, incoming: Grads) -> None:
        if (grad := incoming[0]) is None or torch.is_grad_enabled():
            return
        dtypes = {grad.dtype, *(each.dtype for each in found if each is not None)}
        limit = max(tolerance(dtype, grad.device) for dtype in dtypes)

        @cache
        def magnitudes() -> list[Tensor | None]:
            """A norm or a softmax maps a constant to zero, so magnitudes alone would cancel too."""
            with same_randomness():
                signs = torch.randn_like(grad).sign()
            sizes = self._again(node, incoming, found, Operands.MAGNITUDES)
            mixed = self._again(node, [grad * signs, *incoming[1:]], found, Operands.EXACT)
            pairs = zip(sizes, mixed, strict=True)
            return [a if a is None or b is None else a.abs().maximum(b.abs()) for a, b in pairs]

        own = cache(partial(self._again, node, incoming, found, Operands.STOCK))
        for i, wanted in enumerate(self._again(node, incoming, found, Operands.EXACT)):
            if node.next_functions[i][0] is None:
                continue
            terms, by_torch = (partial(lambda f, i: f()[i], f, i) for f in (magnitudes, own))
            passed, error, torch_error = judge(found[i], wanted, limit, terms, by_torch)
            self.errors[layer] = max(self.errors[layer], error)
            self.torch_errors[layer] = max(self.torch_errors[layer], torch_error)
            if not passed:
                self._note(
                    layer, node.name(), f"a gradient is off by {error:.1e} (limit {limit:g})"
                )
        self._unpacked.clear()

    def _note_randomness(self, incoming: Grads) -> None:
        if (grad := incoming[0]) is not None:
            self._rewind = _rewinder(grad.device)

    def _check_rule(self, node: Node, layer: str, found: Grads, incoming: Grads) -> None:
        if (grad := incoming[0]) is None or torch.is_grad_enabled():
            return
        with same_randomness():
            self._rewind()
            wanted = self._again(node.apply, incoming, found, Operands.STOCK)
        limit = tolerance(grad.dtype, grad.device)
        for ours, again in zip(found, wanted, strict=True):
            error = relative_error(ours, again, limit, lambda: None)
            self.errors[layer] = max(self.errors[layer], error)
            if error > limit:
                problem = f"a gradient is off by {error:.1e} (limit {limit:g})"
                self._note(layer, "a layer with another rule", problem)
        self._unpacked.clear()

    def _again(self, node: Node, grads: Grads, like: Grads, of: Operands) -> Grads:
        self._of = of
        try:
            found = node(*(grad if grad is None else of(grad) for grad in grads))
        finally:
            self._of = None
        # The gradient of a tensor that was broadcast is summed by the engine, not by the node.
        # A Function also returns a None for each argument that is no tensor.
        pairs = zip(found if isinstance(found, tuple) else (found,), like, strict=False)
        return [
            a if a is None or b is None or a.shape == b.shape else a.sum_to_size(b.shape)
            for a, b in pairs
        ]

    def _note(self, layer: str, node: str, problem: str) -> None:
        if problem:
            self.problems.setdefault(layer, f"in {node}, {problem}")


def _rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the generators of the CPU and the device back to where they are now."""
    on_cpu, backend = torch.get_rng_state(), torch.get_device_module(device)
    on_device = None if device.type == "cpu" else backend.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            backend.set_rng_state(on_device, device)

    return rewind
