"""Repeat an op's launches without the Python that worked them out.

Triton takes longer to launch these kernels than a GPU takes to run them. An op's launches follow
from its arguments' shapes, so the first call writes them down, and later calls only allocate and
fill in addresses. A call that also needs one of torch's own kernels is never repeated this way.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regrad._torch.dispatch import TorchDispatchMode
from regrad._torch.native import raw_cuda_stream
from regrad.kernels.cuda.tiles import cdiv

_ALIGNMENT = 256  # bytes; Triton compiles a kernel for whether an address is a multiple of 16
_SIGNATURES = 4096  # that are remembered
_ALLOCATING = {"aten::empty.memory_format", "aten::empty_permuted", "aten::new_empty"}

Outputs = Tensor | Sequence[Tensor]


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]
    addresses: list[tuple[int, int, int]]  # (which argument, in which block, at which offset)


class _Launches(NamedTuple):
    """Its blocks of memory are the op's tensors, then its results, then one for all scratch."""

    results: Sequence[Callable[[], Tensor]]
    scratch: Callable[[], Tensor]
    launches: list[_Launch]
    alone: bool  # the result is one tensor, not a sequence

    def play(self, tensors: Sequence[Tensor]) -> Outputs:
        results, scratch = [allocate() for allocate in self.results], self.scratch()
        blocks = [tensor.data_ptr() for tensor in (*tensors, *results, scratch)]
        stream = _current_stream(scratch.device)
        for run, arguments, addresses in self.launches:
            arguments = arguments.copy()
            for place, block, offset in addresses:
                arguments[place] = blocks[block] + offset
            run(*arguments, stream=stream)
        return results[0] if self.alone else tuple(results)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []  # kept alive, so that no two share an address
        self.launches: list[tuple[Callable[..., None], list[Any]]] = []
        self.complete = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.name() in _ALLOCATING:
            self.allocated.append(result)
        elif not func.is_view or _memory(result) != _memory(args[0]):  # `reshape` may copy
            self.complete = False
        return result

    def script(self, tensors: Sequence[Tensor], returned: Outputs) -> _Launches | None:
        results = [returned] if isinstance(returned, Tensor) else returned
        blocks = {
            _memory(each): (number, each.data_ptr())
            for number, each in enumerate((*tensors, *results))
        }
        if not self.complete or len(blocks) < len(tensors) + len(results):
            return None  # where two share memory, an address does not say which was meant
        scratch, size = len(blocks), 0
        for each in self.allocated:
            if _memory(each) not in blocks:
                blocks[_memory(each)] = scratch, each.data_ptr() - size
                size += cdiv(each.untyped_storage().nbytes(), _ALIGNMENT) * _ALIGNMENT

        def address(tensor: Tensor) -> tuple[int, int]:
            block, start = blocks[_memory(tensor)]
            return block, tensor.data_ptr() - start

        launches = [
            _Launch(
                run,
                [None if isinstance(each, Tensor) else each for each in given],
                [(i, *address(each)) for i, each in enumerate(given) if isinstance(each, Tensor)],
            )
            for run, given in self.launches
        ]
        empty = partial(partial, torch.empty_strided, device=tensors[0].device)
        allocations = [empty(each.shape, each.stride(), dtype=each.dtype) for each in results]
        allocate_scratch = empty((size,), (1,), dtype=torch.uint8)
        return _Launches(allocations, allocate_scratch, launches, isinstance(returned, Tensor))


_RECORDING: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def launch(kernel: Any, programs: int, splits: int = 1) -> Callable[..., None]:
    """As `kernel[programs, splits]`."""

    def run(*args: Any, **kwargs: Any) -> None:
        compiled = kernel[programs, splits, 1](*args, **kwargs)
        if (recording := _RECORDING.get()) is None:
            return
        if compiled is None:  # Triton's interpreter
            recording.complete = False
        else:
            named = [kwargs[name] for name in kernel.arg_names[len(args) :]]
            recording.launches.append((compiled[programs, splits, 1], [*args, *named]))

    return run


def replayed(op: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """An op whose work depends on no tensor's values, run on the device of its first argument."""

    @wraps(op)
    def run(*args: Any) -> Outputs:
        tensors = [each for each in args if isinstance(each, Tensor)]
        known = _scripts(op, _switches(), *map(_signature, args))
        with torch.cuda.device_of(tensors[0]):
            if known:
                return known[0].play(tensors) if known[0] else op(*args)
            token = _RECORDING.set(recording := _Recording())
            try:
                with recording:
                    results = op(*args)
            finally:
                _RECORDING.reset(token)
        known.append(recording.script(tensors, results))
        return results

    return run


def forget() -> None:
    _scripts.cache_clear()


@lru_cache(_SIGNATURES)
def _scripts(*signature: object) -> list[_Launches | None]:
    """Empty until such a call has been recorded."""
    return []


def _signature(argument: object) -> object:
    if isinstance(argument, Tensor):
        layout = argument.shape, argument.stride(), argument.data_ptr() % 16
        return layout, argument.dtype, argument.device
    return tuple(argument) if isinstance(argument, list) else argument


def _switches() -> tuple[object, ...]:
    """All of torch's settings that the launchers read."""
    return (
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
    )


def _current_stream(device: torch.device) -> int:
    return raw_cuda_stream(device)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
