"""Notice that a chosen layer has been replaced, and find what has taken its place."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from regrad._torch.compiler import at_trace_time
from regrad.core.attention import InProjection, projections_of
from regrad.core.layers import host_of, is_linear_layer, label
from regrad.errors import Unsupported
from regrad.runtime.attachment import Attachment
from regrad.runtime.patch import Patch


class _Edge(NamedTuple):
    parent: nn.Module
    key: str
    child: nn.Module


# The followers that watch each parent.
_WATCHED: WeakKeyDictionary[nn.Module, WeakSet["Follower"]] = WeakKeyDictionary()


class Follower:
    """Each module above a chosen layer checks, as it is called, that the layer is still there.

    A model may be entered by a method that no hook sees, so a module that is assigned to one of
    those places checks too, at its first call.
    """

    def __init__(self, model: nn.Module, on_change: Callable[[], None]) -> None:
        self._model, self._on_change = model, on_change
        self._edges: dict[str, _Edge] = {}
        self._paths: dict[nn.Module, list[str]] = {}
        self._undo: list[Callable[[], None]] = []

    def watch(self, attachments: Iterable[Attachment]) -> None:
        """Take the model as it stands for the right one."""
        self.stop()
        modules = dict(self._model.named_modules(remove_duplicate=False))
        self._edges, self._paths = {}, {}
        for path, module in modules.items():
            self._paths.setdefault(module, []).append(path)
        checks: dict[nn.Module, tuple[dict[str, _Edge], list[Attachment]]] = {}
        for attachment in attachments:
            for path in self._paths.get(host_of(attachment.layer)[0], ()):
                edges = {
                    child: _Edge(modules[parent], child.rpartition(".")[2], modules[child])
                    for parent, child in _steps(path)
                }
                self._edges |= edges
                for edge in edges.values():
                    seen, below = checks.setdefault(edge.parent, ({}, []))
                    seen |= edges
                    below.append(attachment)
        _watch_assignments()
        for parent, (edges, below) in checks.items():
            check = _as_pre_hook(partial(self._check_below, list(edges.values()), below))
            self._undo.append(Patch.of(parent).add_hook(parent.register_forward_pre_hook(check)))
            _WATCHED.setdefault(parent, WeakSet()).add(self)
            if isinstance(parent, nn.TransformerEncoder) and any(x.changes_forward for x in below):
                # Only attention's fused inference path takes the nested tensor that it would make.
                self._undo.append(Patch.of(parent).set("use_nested_tensor", False))

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()
        for edge in self._edges.values():
            _WATCHED.get(edge.parent, set()).discard(self)

    def check(self, edges: Iterable[_Edge] | None = None) -> None:
        if self.has_changed(edges):
            self._on_change()

    def has_changed(self, edges: Iterable[_Edge] | None = None) -> bool:
        for parent, key, child in self._edges.values() if edges is None else edges:
            if parent._modules.get(key) is not child:
                return True
        return False

    def successors(self, layers: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
        """The modules that now do the work of these layers, each under its layer's name."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        present = set(modules.values())
        return [
            (name, _same_place(host, layer, name))
            for name, layer in layers
            for path in self._paths.get(host_of(layer)[0], ())
            for host in self._successors(name, path, modules, present)
        ]

    def _check_below(self, edges: list[_Edge], below: list[Attachment]) -> None:
        self.check(edges)
        for attachment in below:
            attachment.repair()

    def _successors(
        self, name: str, path: str, modules: Mapping[str, nn.Module], present: set[nn.Module]
    ) -> list[nn.Module]:
        changed = [at for _, at in _steps(path) if modules.get(at) is not self._edges[at].child]
        if not changed or (top := modules.get(changed[0])) is None:
            return []  # in its place, or deleted
        old, new = self._edges[path].child, modules.get(path)
        if new is old or self._shifted(changed[0], top):
            return []
        if old in present:  # wrapped, as by peft, or moved; maybe beside a copy that runs instead
            fresh = [module for module in top.modules() if module not in self._paths]
            return [x for x in fresh if type(x) is type(old) and (x is new or _equal(x, old))]
        if is_linear_layer(old) and isinstance(top, nn.Identity):  # the usual way to drop a head
            return []
        if new is None or (is_linear_layer(old) and not is_linear_layer(new)):
            raise _cannot_follow(name, f"{changed[0]!r} is now a {type(top).__name__}")
        return [new]

    def _shifted(self, path: str, module: nn.Module) -> bool:
        """Whether it has only moved up or down a list, after an insertion or a deletion."""
        parent, _, key = path.rpartition(".")
        before = self._paths.get(module, ())
        return key.isdigit() and any(at.rpartition(".")[0] == parent for at in before)

    def _assigned(self, parent: nn.Module, key: str, new: nn.Module) -> None:
        old = parent._modules.get(key)
        if new is not old and any(path in self._edges for path in self._paths.get(old, ())):  # type: ignore[arg-type]
            for module in new.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._undo.append(Attachment.of(module).before_next_call(self.check))


def _as_pre_hook(check: Callable[[], None]) -> Callable[..., None]:
    run = at_trace_time(check)
    return lambda module, args: run()


@cache
def _watch_assignments() -> None:
    def assigned(parent: nn.Module, key: str, new: nn.Module | None) -> None:
        if new is not None and Patch.find(parent):
            for follower in list(_WATCHED.get(parent, ())):
                follower._assigned(parent, key, new)

    register_module_module_registration_hook(assigned)


def _steps(path: str) -> list[tuple[str, str]]:
    """(parent, child), from the model down to the path."""
    keys = path.split(".") if path else []
    return [(".".join(keys[:depth]), ".".join(keys[: depth + 1])) for depth in range(len(keys))]


def _same_place(host: nn.Module, layer: nn.Module, name: str) -> nn.Module:
    if not isinstance(layer, InProjection):
        return host
    if not isinstance(host, nn.MultiheadAttention) or layer.key not in projections_of(host):
        raise _cannot_follow(name, f"its attention is now a {type(host).__name__}")
    return InProjection(host, layer.key)


def _cannot_follow(name: str, why: str) -> Unsupported:
    return Unsupported(
        f"layer {label(name)!r} has been replaced by something that its rule cannot follow: "
        f"{why}. Remove the handle, and call regrad.apply again"
    )


def _equal(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = list(one.parameters()), list(other.parameters())
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) > 0 and all(torch.equal(a, b.to(a.device)) for a, b in pairs)
