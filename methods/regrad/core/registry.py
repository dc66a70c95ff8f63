"""An open table by type of rule, so that a new rule edits no central list."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self) -> None:
        self.by_type: dict[type, T] = {}

    def register(self, *types: type) -> Callable[[T], T]:
        """A decorator."""

        def add(entry: T) -> T:
            self.by_type.update(dict.fromkeys(types, entry))
            return entry

        return add

    def find(self, rule: object) -> T | None:
        """The entry of the rule's type, or of the nearest base class that has one."""
        return next((self.by_type[t] for t in type(rule).__mro__ if t in self.by_type), None)
