"""A case's training step, launched from Python or replayed from CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import regrad
from regrad_bench.gpu.cases import Case
from regrad_bench.measure.timing import WARM_UP_STEPS, Stopwatch

Parts = Sequence[Callable[[], None]]  # forward, backward, optimizer
Timed = Callable[[], list[float]]


class Step:
    """A model with random inputs and a random dL/dy, the same each time that it is made."""

    def __init__(
        self, case: Case, device: torch.device, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        torch.manual_seed(0)
        self.case, self.device = case, device
        placement: dict[str, Any] = {"dtype": dtype, "memory_format": layout}
        with device:
            self.model = case.build().to(**placement)
            self.inputs = tuple(
                torch.randn(shape).to(**placement if len(shape) == 4 else {"dtype": dtype})
                for shape in case.input_shapes
            )
        for x in self.inputs:
            x.requires_grad_(case.input_gradient)
        with torch.no_grad():
            self._grads = list(map(torch.randn_like, _listed(self.model(*self.inputs))))
        # At a rate of 0 the optimizer does all its work, and the weights stay as they are.
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0, momentum=0.9)
        self._outputs: list[Tensor] = []

    def verify(self, rule: regrad.Rule, method: str) -> regrad.Report:
        def loss(output: Tensor | list[Tensor]) -> Tensor:
            pairs = zip(_listed(output), self._grads, strict=True)
            return torch.stack([(y * grad).sum() for y, grad in pairs]).sum()

        return regrad.verify(self.model, rule, self.inputs, self.case.layers, method, loss)

    def eager(self) -> Timed:
        return partial(_timed, self.device, self._parts)

    def graphed(self) -> Timed:
        """The GPU's own time: a replay leaves out Python and the launching of each kernel."""
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for part in [*self._parts] * WARM_UP_STEPS:
                part()
        graphs = [torch.cuda.CUDAGraph() for _ in self._parts]
        for graph, part in zip(graphs, self._parts, strict=True):
            with torch.cuda.graph(graph, pool, stream):
                part()
        return partial(_timed, self.device, [graph.replay for graph in graphs])

    @property
    def _parts(self) -> Parts:
        return self._forward, self._backward, self._update

    def _forward(self) -> None:
        self._outputs = _listed(self.model(*self.inputs))

    def _backward(self) -> None:
        torch.autograd.backward(self._outputs, self._grads)
        self._outputs = []

    def _update(self) -> None:
        self._optimizer.step()
        for leaf in (*self.model.parameters(), *self.inputs):
            leaf.grad = None


def _timed(device: torch.device, parts: Parts) -> list[float]:
    watch = Stopwatch(device)
    for part in parts:
        part()
        watch.lap()
    return watch.seconds()


def _listed(output: Tensor | list[Tensor]) -> list[Tensor]:
    return [output] if isinstance(output, Tensor) else output
