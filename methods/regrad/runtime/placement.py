"""Where one handle's rule sits in a model, also after the model has changed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from regrad.core.layers import child_name, label
from regrad.errors import Unsupported
from regrad.runtime.attachment import Attachment
from regrad.runtime.follower import Follower
from regrad.runtime.kind import BlockKind, Request
from regrad.runtime.unreached import UseCheck


class Placement:
    """A layer that has been replaced keeps the rule too, since it may come back."""

    def __init__(
        self,
        owner: object,
        model: nn.Module,
        layers: dict[str, nn.Module],
        renew: Callable[[], None],
    ) -> None:
        """`renew` sets the owner's rule again, on the layers as they are then."""
        self.layers = layers
        self._owner, self._model = owner, model
        self._names: WeakKeyDictionary[Attachment, str] = WeakKeyDictionary()
        self._inside: WeakKeyDictionary[Attachment, str] = WeakKeyDictionary()
        self._follower = Follower(model, partial(self.follow, renew))
        self._watching: object = None
        self._use_check: UseCheck | None = None
        self.attachments = {name: Attachment.of(layer) for name, layer in layers.items()}
        self._names.update({each: name for name, each in self.attachments.items()})

    def set(
        self, request_for: Callable[[str], Request], commit: Callable[[Request], Request]
    ) -> None:
        """Put a request on every layer, or on none if one refuses. `commit` may still edit it."""
        requests = {each: request_for(name) for each, name in self._names.items()}
        choices = {each: each.check(self._owner, requests[each]) for each in requests}
        for each, request in requests.items():
            each.set(self._owner, commit(request), choices[each])
        before, self._inside = self._inside, WeakKeyDictionary()
        for name, each, request in self._inside_blocks():
            self._inside[each] = name
            each.set(self._owner, replace(request, name=name, inside_block=True))
        for each in set(before) - set(self._inside) - set(self._names):
            each.drop(self._owner)
        self._watch()

    def update(self, **changes: object) -> None:
        for each in self._all():
            each.set(self._owner, replace(each.requests[self._owner], **changes))  # type: ignore[arg-type]
        self._watch()

    def remove(self) -> None:
        self._follower.stop()
        self.end_use_check()
        for each in self._all():
            each.drop(self._owner)

    def end_use_check(self) -> None:
        if self._use_check:
            self._use_check.remove()
            self._use_check = None

    def _all(self) -> list[Attachment]:
        return [each for each in (*self._names, *self._inside) if self._owner in each.requests]

    def _inside_blocks(self) -> Iterator[tuple[str, Attachment, Request]]:
        """A model can be entered by any method, so a rule on a block is on all of its parts too."""
        seen = {each.layer for each in self._names}
        for block, attachment in self.attachments.items():
            request = attachment.requests[self._owner]
            kind = request.group.kind
            covers = isinstance(kind, BlockKind) and kind.covers_parts
            for name, module in attachment.layer.named_modules() if covers else ():
                has_forward = type(module).forward is not nn.Module.forward
                scripted = isinstance(module, torch.jit.ScriptModule)
                if module not in seen and has_forward and not scripted:
                    seen.add(module)
                    yield child_name(block, name), Attachment.of(module), request

    def _watch(self) -> None:
        request = next(iter(self.attachments.values())).requests[self._owner]
        wanted = not request.paused and (request.rule.changes_forward, request.group.kind)
        if wanted == self._watching:
            return
        self._watching = wanted
        self.end_use_check()
        if not wanted:
            self._follower.stop()
            return
        self._follower.watch(self._all())
        if not isinstance(request.group.kind, BlockKind):
            self._use_check = UseCheck(self._model, [*self.attachments.values()])

    def follow(self, renew: Callable[[], None], only_if_moved: bool = False) -> None:
        """Take in the layers that have replaced ours, and let `renew` put the rule on them all."""
        if not self._follower.has_changed():
            return None if only_if_moved else renew()
        known = {each.layer for each in self._names}
        found = self._follower.successors([(name, x.layer) for x, name in self._names.items()])
        added = {Attachment.of(layer): name for name, layer in found if layer not in known}
        added = {each: name for each, name in added.items() if each not in self._names}
        before = dict(self.attachments)
        self._place(before | {name: each for each, name in added.items()})
        self._names.update(added)
        self._watching = None
        try:
            renew()
        except (Unsupported, ValueError) as error:
            for each in added:
                del self._names[each]
            self._place(before)
            names = ", ".join(repr(label(name)) for name in added.values())
            raise Unsupported(
                f"the rule cannot follow to what has replaced layer {names}: {error}"
            ) from error

    def _place(self, attachments: dict[str, Attachment]) -> None:
        self.attachments = attachments
        self.layers.update({name: each.layer for name, each in attachments.items()})
