"""Compress what is saved during one call of a layer.

The forward pass is torch's own, under saved-tensor hooks. A hook is not told which op saves a
tensor, so it keeps the tensor whole at first. Each later save reads the part of the graph that is
new behind it, and packs what those nodes hold by their plans.
"""

from collections.abc import Callable, Mapping
from itertools import count
from random import Random
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from regrad._torch.autograd import next_node_number, outer_hooks, own_hooks
from regrad._torch.dispatch import own_ops
from regrad._torch.pytree import tree_leaves
from regrad.compression import graph
from regrad.compression.codecs import Codec, Logits, Quantized
from regrad.compression.graph import Found, Node, makes_weight, new_nodes, saved_by, unwrapped
from regrad.compression.layout import memory_order
from regrad.compression.packed import Packed
from regrad.compression.plans import PLANS, Form
from regrad.compression.saved import Place, Saved
from regrad.compression.seeds import Seeds
from regrad.compression.waiting import Waiting
from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.kernels.packing import Kernels

_NODES_OF_ONE_OP = 3  # in place on a view: its own, one that copies it in, and the new view's


class Witness(Protocol):
    """Sees each tensor as it is packed, and does the unpacking, so that `verify` can check both."""

    def packed(self, node: Node, saved: Saved, original: Tensor, lossless: bool) -> None: ...

    def unpack(self, saved: Saved) -> Tensor: ...


class Compressor:
    """One rule on some layers. They share a tensor that several of them save in one pass."""

    def __init__(
        self, codec: Codec | None, kernels: Mapping[str, Callable[[Tensor], Kernels]]
    ) -> None:
        self.codec, self.kernels = codec, kernels
        self.witness: Witness | None = None
        self.seeds = Seeds()
        self._packed: WeakValueDictionary[Place, Packed] = WeakValueDictionary()
        self._called: set[str] = set()

    def run(self, layer: str, forward: Callable[[], Any]) -> Any:
        # Seeds are taken under no_grad too, as in reentrant checkpointing's first pass.
        with own_ops():
            seeds = self.seeds.for_call(layer) if isinstance(self.codec, Quantized) else Random(0)
        if not torch.is_grad_enabled():
            return forward()
        around = outer_hooks()
        if around or layer in self._called:  # another pass, or one that may be run again alone
            self._packed, self._called = WeakValueDictionary(), set()
        self._called.add(layer)
        scope = _Scope(self, layer, seeds, self._packed)
        try:
            with own_hooks(scope.pack, scope.unpack):
                output = forward()
            with torch.no_grad(), own_ops():
                scope.finish([leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)])
                for saved in list(scope.saved.values()) if around else ():
                    saved.hand_to(*around)
            return output
        finally:
            scope.close()


class _Scope:
    def __init__(
        self,
        owner: Compressor,
        layer: str,
        seeds: Random,
        packed: WeakValueDictionary[Place, Packed],
    ) -> None:
        self.saved: WeakValueDictionary[int, Saved] = WeakValueDictionary()
        self._owner, self._layer, self._seeds, self._packed = owner, layer, seeds, packed
        self._numbers, self._first = count(), next_node_number()
        self._seen: set[int] = set()
        self._savers: set[int] = set()  # the nodes that are safe to unpack from
        self._unfinished: list[Node] = []
        self._waiting = Waiting(self._first)
        self._reading = False

    def pack(self, tensor: Tensor) -> Saved:
        with own_ops():
            if not graph.SHOWS_PACKED:
                self._savers.add(graph.saver_of(tensor))
            self.saved[next(self._numbers)] = saved = Saved(self._layer, tensor)
            self._read([tensor.grad_fn])
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        if self._reading:
            raise Found(saved)
        self._owner.seeds.move_on()
        return self._owner.witness.unpack(saved) if self._owner.witness else saved.unpack()

    def finish(self, outputs: list[Tensor]) -> None:
        self._read([output.grad_fn for output in outputs])
        if not any(output.dim() == 0 and output.requires_grad for output in outputs):
            # The loss reads the outputs, and may divide by what a last softmax saved.
            returned = {place.storage for place in map(Place.of, outputs) if place}
            for node, form in self._waiting.rest():
                place = form.saved.place if form.saved else None
                if place and place.storage in returned:
                    continue
                if not form.fragile or (place and self._has_logits(place)):
                    self._store(node, form)

        saved = [(each, each.place[:3]) for each in self.saved.values() if each.place]
        whole = {memory: each.whole for each, memory in saved if each.whole is not None}
        for each, memory in saved:
            if each.whole is None and (other := whole.get(memory)) is not None:
                each.share(other)

    def close(self) -> None:
        """The graph holds the hooks, and so this scope, which must not hold the graph."""
        self._unfinished, self._seen, self._savers = [], set(), set()
        self._waiting = Waiting(self._first)

    def _has_logits(self, place: Place) -> bool:
        return isinstance(getattr(self._packed.get(place), "codec", None), Logits)

    def _read(self, ends: list[Node]) -> None:
        nodes = [*self._unfinished, *map(unwrapped, new_nodes(ends, self._first, self._seen))]
        if not nodes:
            return
        self._unfinished, self._reading = [], True
        try:
            for node in nodes:
                self._follow_plan(node)
        finally:
            self._reading = False

    def _follow_plan(self, node: Node) -> None:
        name = node.name()
        # Compiled code without parameters is one more op that has no plan.
        if name == "CompiledFunctionBackward" and any(
            makes_weight(n) for n, _ in node.next_functions
        ):
            raise Unsupported(
                f"CompressSaved cannot reach the layers that are compiled inside layer "
                f"{label(self._layer)!r}. Compile the whole model, or leave them out of layers="
            )
        self._waiting.guard(node)
        if name not in PLANS or not (graph.SHOWS_PACKED or node._sequence_nr() in self._savers):
            return
        plan, last = PLANS[name]
        if last and saved_by(node, last) is None:
            if node._sequence_nr() >= next_node_number() - _NODES_OF_ONE_OP:
                self._unfinished.append(node)  # this very save may be its output
            return
        for form in list(plan(node)):
            # Oldest first: an op that made a tensor knows best how to store it.
            for entry in self._waiting.behind_layer(node) if form.of_layer else ():
                self._store(*entry)
            if form.of_layer or form.lossless:
                self._store(node, form)
            elif self._owner.codec:
                self._waiting.add(node, form)

    def _store(self, node: Node, form: Form) -> None:
        saved, codec = form.saved, form.lossless or self._owner.codec
        if codec is None or saved is None:
            return
        if saved.unreadable and not saved.parameter:
            raise Unsupported(
                f"CompressSaved cannot read the values of a {type(saved.whole).__name__} in layer "
                f"{label(self._layer)!r}. Choose layers= that work on plain tensors"
            )
        if not saved.can_shrink:
            return
        tensor, place = saved.whole, saved.place
        assert tensor is not None and place
        if tensor.is_complex() or not (form.lossless or tensor.is_floating_point()):
            return
        codec = form.around(codec) if form.around else codec
        packed = None if form.lossless else self._packed.get(place)
        if packed and isinstance(codec, Logits) and packed.codec != codec:
            packed = None
        # Another op may have packed it in another shape, or by another batch norm's statistics.
        fits = packed is None or (
            not form.around and (packed.shape, packed.order) == (tensor.shape, memory_order(tensor))
        )
        if packed is None:
            kernels = self._owner.kernels[self._layer](tensor)
            packed = Packed.of(tensor, codec, kernels, self._seeds)
            if not form.lossless:
                self._packed[place] = packed
        saved.store(packed, form.in_slices and fits, form.mend)
        if self._owner.witness:
            self._owner.witness.packed(node, saved, tensor, bool(form.lossless))
