"""A layer's weight and bias as one call saw them, though a step may precede its backward pass."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from regrad._torch.autograd import in_backward
from regrad._torch.dispatch import uncached
from regrad.core.tensors import base_of, version


class SeenParameter:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)

    def value(self) -> Tensor | None:
        """None if it is no longer what the call saw."""
        return self._tensor if self._version == version(self._tensor) else None


class ParameterKeeper:
    """Copies the parameters of one layer that learn, if its rules read them in backward.

    Which they read, the first backward pass shows; until then, any might be. A version counter
    guards the rest. It would not do for all, since a write through `.data` leaves it as it is.
    """

    def __init__(self) -> None:
        self._rules: Sequence[object] = ()
        self._read: set[str] | None = None
        self._copies: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def follow(self, rules: Sequence[object]) -> None:
        if list(map(id, rules)) != list(map(id, self._rules)):
            self._rules, self._read = rules, None

    def note_read(self, *names: str) -> None:
        self._read = {*(self._read or ()), *names}

    def keep(self, name: str, parameter: Tensor) -> SeenParameter:
        value = parameter.detach()
        expected = self._read is None or name in self._read
        # A computed weight is this call's own tensor, and a recomputation is about to be used.
        learns = parameter.requires_grad and base_of(parameter).is_leaf
        if not (expected and learns) or in_backward():
            return SeenParameter(value)
        with uncached():
            copy = self._copies.get(name)  # the calls of a recurrent layer share one
            if copy is None or not _equal(copy, value):
                copy = self._copies[name] = value.clone()
        return SeenParameter(copy)


def _equal(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
