"""`ctx`: what a rule may read of one call of a layer."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor


class Context:
    """One call of the layer `name`, in one backward pass. Each field is fetched when first read."""

    def __init__(self, name: str, read: Callable[[str], Any]) -> None:
        self.name = name
        self._read = read

    @cached_property
    def call(self) -> int:
        """Which of the layer's calls since the last backward pass this is, from 0."""
        return self._read("call")

    @cached_property
    def weight(self) -> Tensor | None:
        return self._read("weight")

    @cached_property
    def bias(self) -> Tensor | None:
        return self._read("bias")

    @cached_property
    def input(self) -> Tensor:
        return self._read("input")

    @cached_property
    def grad_output(self) -> Tensor:
        """dL/dy as it reached the layer."""
        return self._read("grad_output")

    @cached_property
    def grad_input(self) -> Tensor:
        """The dL/dx that the stock backward pass makes of `grad_output`."""
        return self._read("grad_input")
