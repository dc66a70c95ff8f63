"""One handle for a list of rules: each has a handle of its own, and they change together."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from regrad._torch.optimizer_steps import check_optimizer
from regrad.rules.base import Rule
from regrad.runtime.handle import Handle
from regrad.runtime.kind import BlockKind


class ListHandle(Handle):
    def __init__(self, parts: Sequence[Handle]) -> None:
        self.parts = tuple(parts)
        self._paused = self._removed = False
        self._schedule = None

    @property
    def rule(self) -> Any:
        return [part.rule for part in self.parts]

    @rule.setter
    def rule(self, rules: Any) -> None:
        self._check_attached()
        _swap(self._by_part(rules))

    @property
    def methods(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for part in self.parts:
            on_blocks = bool(part.methods) and isinstance(part._group.kind, BlockKind)
            found |= part.methods | (found if on_blocks else {})
        return found

    def hold(self, optimizer: Optimizer) -> None:
        self._check_attached()
        check_optimizer("hold", optimizer)
        held, refusals = [], []
        with ExitStack() as undo:
            for part in self.parts:
                undo.callback(setattr, part._hold, "_asked", part._hold._asked)
                try:
                    part._hold.add(optimizer, part.rule)
                    held.append(part)
                except ValueError as refusal:
                    refusals.append(str(refusal))
            undo.pop_all()
        if not held:
            raise ValueError("; ".join(refusals) or "hold needs a Mask, and the list is empty")
        for part in held:
            part.hold(optimizer)

    def remove(self) -> None:
        self._removed = True
        self._end_schedule()
        for part in reversed(self.parts):
            part.remove()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_schedule": None, "_removed": True}

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.parts)) or "no rules"

    def _advance(self, rules: Any) -> None:
        wanted: dict[Handle, Any] = (
            dict.fromkeys(self.parts) if rules is None else self._by_part(rules)
        )
        _swap({part: rule for part, rule in wanted.items() if part._is_new(rule)})
        for part, rule in wanted.items():
            part._advance(rule)
        self._paused = rules is None or (bool(self.parts) and all(x.paused for x in self.parts))

    def _set_paused(self, paused: bool) -> None:
        self._check_attached()
        for part in () if paused else self.parts:  # only this can fail
            part._placement.follow(part._renew, only_if_moved=True)
        for part in self.parts:
            part._set_paused(paused)
        self._paused = paused

    def _by_part(self, rules: Any) -> dict[Handle, Any]:
        if not isinstance(rules, list | tuple):
            raise TypeError(f"this handle has a list of rules, so give it a list, not {rules!r}")
        if len(rules) != len(self.parts):
            raise ValueError(
                f"this handle has {len(self.parts)} rules, not {len(rules)}. For another number, "
                "remove it and call regrad.apply again"
            )
        return dict(zip(self.parts, rules, strict=True))


def _swap(rules: Mapping[Handle, Rule]) -> None:
    """All or none. Each new rule must fit the other new ones, and need not fit the old."""
    for part in rules:
        part._placement.follow(part._renew, only_if_moved=True)
    groups = {part: part._group_for(rule) for part, rule in rules.items()}
    requests = [
        (attachment, part, part._request(group, name))
        for part, group in groups.items()
        for attachment, name in part._placement._names.items()
    ]
    with ExitStack() as undo:
        for attachment, part, request in requests:
            undo.callback(attachment.requests.__setitem__, part, attachment.requests[part])
            attachment.requests[part] = request
        for attachment, part, request in requests:
            attachment.check(part, request)
        undo.pop_all()
    for part, rule in rules.items():
        part.rule = rule
