"""A batch of any structure, which stays as it is whatever a loss does to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from regrad_bench.tasks.structures import copy_with, distinct_tensors
from regrad_bench.tasks.workload import Batch


class OpaqueBatch(Batch):
    """A user's loss runs the model, so it is the `forward`, and there are no `inputs`."""

    def __init__(
        self, value: Any, loss: Callable[[nn.Module, Any], Tensor], copy: Callable[[Tensor], Tensor]
    ) -> None:
        self._value, self._loss, self._copy = value, loss, copy
        self._originals = distinct_tensors(value)
        # Made here, since a copy in each step would count towards its time and its memory.
        self._copies = {id(tensor): copy(tensor) for tensor in self._originals}

    @property
    def inputs(self) -> tuple[()]:
        return ()

    def forward(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        return self.loss_of(model)

    def loss_of(self, model: nn.Module) -> Tensor:
        with self.lent() as batch:
            return self._loss(model, batch)

    def loss(self, output: Tensor) -> Tensor:
        return output

    @contextmanager
    def lent(self) -> Iterator[Any]:
        """New containers around the same data. A tensor once written to is copied from then on."""

        def lend(original: Tensor) -> Tensor:
            copy = self._copies.get(id(original))
            lent = self._copy(original) if copy is None else copy.detach()
            return lent.requires_grad_(original.requires_grad)

        versions = {key: tensor._version for key, tensor in self._copies.items()}
        try:
            yield copy_with(self._value, self._originals, lend)
        finally:
            for key, version in versions.items():
                if self._copies[key]._version != version:
                    del self._copies[key]
