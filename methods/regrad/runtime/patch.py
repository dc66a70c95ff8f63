"""What regrad puts on one module: it comes off without a trace, and copies do not get it."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Sequence
from types import MethodType
from typing import Any, Protocol

from torch import nn
from torch.utils.hooks import RemovableHandle

_MISSING = object()
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class Carried(Protocol):
    """A rule that a copy of the module is to get."""

    def put_on(self, module: nn.Module) -> None: ...


class AttachedRules(Protocol):
    """The rules of one layer whose parameters the module holds."""

    def carried(self) -> Sequence[Carried]: ...

    def replicate(self, replica: nn.Module) -> None: ...


class Patch:
    """Attributes of the instance and hooks. The class stays, since other code compares it.

    Whatever is bound to the module would run the original from inside a copy. So the patch also
    takes over copying, pickling and `DataParallel`'s replication.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.attachments: dict[str, AttachedRules] = {}
        self._attributes: dict[str, tuple[object, object]] = {}  # ours, and what it hides
        self._users: Counter[str] = Counter()
        self._hooks: list[int] = []
        self._overrides: dict[str, Callable[..., Any]] = {
            "__reduce_ex__": self._reduce,
            "__deepcopy__": self._deep_copy,
            "_replicate_for_data_parallel": self._replicate,
        }

    @staticmethod
    def find(module: nn.Module) -> "Patch | None":
        found = getattr(vars(module).get("__reduce_ex__"), "__self__", None)
        return found if isinstance(found, Patch) and found.module is module else None

    @staticmethod
    def of(module: nn.Module) -> "Patch":
        """Put something on it at once: it leaves the module when its last part is taken off."""
        if (patch := Patch.find(module)) is None:
            patch = Patch(module)
            vars(module).update(patch._overrides)
        return patch

    def set(self, name: str, value: object) -> Callable[[], None]:
        """Returns the function that takes it off, unless another tool has replaced it by then.

        Where several set one name, the first value stays until the last has taken it off.
        """
        if name not in self._attributes:
            self._attributes[name] = value, vars(self.module).get(name, _MISSING)
            vars(self.module)[name] = value
        self._users[name] += 1

        def remove() -> None:
            self._users[name] -= 1
            if not self._users[name]:
                self._take_out(name, vars(self.module))
                del self._attributes[name]
                self.leave_if_empty()

        return remove

    def add_hook(self, hook: RemovableHandle) -> Callable[[], None]:
        """Returns the function that removes it."""
        self._hooks.append(hook.id)

        def remove() -> None:
            hook.remove()
            self._hooks.remove(hook.id)
            self.leave_if_empty()

        return remove

    def leave_if_empty(self) -> None:
        in_use = self.attachments or self._attributes or self._hooks
        if not in_use and Patch.find(self.module) is self:
            for name in self._overrides:
                vars(self.module).pop(name, None)

    def _take_out(self, name: str, state: dict[str, Any]) -> None:
        ours, hidden = self._attributes[name]
        found = state.get(name)
        if found is not ours and not (isinstance(found, MethodType) and found == ours):
            return
        if isinstance(ours, dict):  # it has taken the writes since
            state[name] = dict(ours.items())
        elif hidden is _MISSING:
            del state[name]
        else:
            state[name] = hidden

    def _unpatched(self, memo: Container[object] = ()) -> nn.Module:
        """A shallow twin of the module as it would be without regrad."""
        twin = object.__new__(type(self.module))
        state = vars(twin)
        state |= {key: x for key, x in vars(self.module).items() if key not in self._overrides}
        for name in self._attributes:
            self._take_out(name, state)
        for name in _HOOKS:
            if id(state[name]) not in memo:  # or whoever copies has a table to put in its place
                state[name] = OrderedDict(x for x in state[name].items() if x[0] not in self._hooks)
        return twin

    def _carried(self) -> list[Carried]:
        return [each for attachment in self.attachments.values() for each in attachment.carried()]

    def _reduce(self, protocol: int, memo: Container[object] = ()) -> Any:
        reduced: Any = self._unpatched(memo).__reduce_ex__(max(protocol, 2))
        if not (carried := self._carried()):
            return reduced
        build, arguments, state = (*reduced, None)[:3]
        return revive, (build, arguments), (state, carried)

    def _deep_copy(self, memo: dict[Any, Any]) -> nn.Module:
        if not hasattr(type(self.module), "__deepcopy__"):
            return copy._reconstruct(self.module, memo, *self._reduce(4, memo))  # type: ignore[attr-defined]
        # A module that refers to itself comes here again, and must find the copy under way.
        twin = memo.setdefault((Patch, id(self)), self._unpatched(memo))
        if id(twin) in memo:
            return memo[id(twin)]
        result = memo[id(self.module)] = copy.deepcopy(twin, memo)
        _carry(result, copy.deepcopy(self._carried(), memo))
        return result

    def _replicate(self) -> nn.Module:
        replica = self._unpatched()._replicate_for_data_parallel()
        for attachment in self.attachments.values():
            attachment.replicate(replica)
        return replica


def revive(build: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """An empty module that takes its state together with its rules. Saved models name this."""
    module = build(*arguments)

    def set_state(given: tuple[Any, list[Carried]]) -> None:
        state, carried = given
        del vars(module)["__setstate__"]
        if state is not None:
            module.__setstate__(state)
        _carry(module, carried)

    vars(module)["__setstate__"] = set_state
    return module


def _carry(module: nn.Module, carried: list[Carried]) -> None:
    for each in filter(None, carried):
        each.put_on(module)
