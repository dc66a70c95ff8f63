"""A step's parts replayed from CUDA graphs, which leaves out Python and each kernel's launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import regrad
from regrad_bench.measure.timing import WARM_UP_STEPS

StepPart = Callable[[], None]


@dataclass(frozen=True)
class _Replay:
    graph: "torch.cuda.CUDAGraph"
    part: StepPart  # keeps alive the tensors that the graph reads and writes

    def __call__(self) -> None:
        self.graph.replay()


def as_graphs(parts: Sequence[StepPart], device: torch.device) -> list[StepPart]:
    """One for each part, to be called in the same order."""
    if device.type != "cuda":
        raise regrad.Unsupported(f'launch = "graph" needs a CUDA device, not {device}')
    with torch.cuda.device(device):
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for part in [*parts] * WARM_UP_STEPS:
                part()
        replays = [_Replay(torch.cuda.CUDAGraph(), part) for part in parts]
        for replay in replays:
            with torch.cuda.graph(replay.graph, pool, stream):
                replay.part()
    return [*replays]
