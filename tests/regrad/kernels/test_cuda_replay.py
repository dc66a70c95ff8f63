"""An op's later calls, which repeat the launches of its first."""

import ctypes
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

pytest.importorskip("triton")


def by_address(run, first_arguments):
    """What a compiled kernel is to a GPU: it takes every argument, and tensors as addresses."""

    def at(address, like):
        size = like.untyped_storage().nbytes() - like.storage_offset() * like.element_size()
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=like.dtype)

    def launch(*arguments, stream):
        pairs = zip(arguments, first_arguments, strict=True)
        run(*(at(new, old) if isinstance(old, torch.Tensor) else new for new, old in pairs))

    return defaultdict(lambda: launch)


@pytest.fixture
def launched(triton_device, monkeypatch):
    """The kernels that have been launched the slow way."""
    from regrad.kernels.cuda import packing, replay

    kind, names = type(packing._pack), []
    with_grid = kind.__getitem__

    def watched(kernel, grid):
        def run(*args, **kwargs):
            names.append(kernel.fn.__name__)
            with _disable_current_modes():  # the interpreter's own copies are no part of an op
                compiled = with_grid(kernel, grid)(*args, **kwargs)
            everything = [*args, *(kwargs[name] for name in kernel.arg_names[len(args) :])]
            return compiled or by_address(with_grid(kernel, grid), everything)

        return run

    monkeypatch.setattr(kind, "__getitem__", watched)
    if triton_device.type == "cpu":
        monkeypatch.setattr(replay, "_current_stream", lambda _: 0)
    replay.forget()
    yield names
    replay.forget()


def check_linear(grad, x, weight):
    from regrad.kernels.cuda import ops

    found = ops.channel_backward(
        grad, ops.top_channels(grad, 3), 3, x, weight, [], [], [], [True] * 3
    )
    kept = grad * (grad.abs().sum(0).argsort(descending=True).argsort() < 3)
    torch.testing.assert_close(found, [kept @ weight, kept.T @ x, kept.sum(0)])


def test_a_later_call_works_on_its_own_tensors(launched, triton_device):
    counts = []
    for start in (0, 8, 4):  # of views into one tensor's memory, which is aligned alike
        with triton_device:
            grad = torch.randn(100)[start:][:48].view(6, 8)
            check_linear(grad, torch.randn(6, 5), torch.randn(8, 5))
        counts.append(len(launched))
    assert counts[0] == counts[2] > 0


def test_what_a_kernel_is_compiled_for_is_never_carried_over(launched, triton_device, monkeypatch):
    with triton_device:
        x, weight = torch.randn(6, 5), torch.randn(8, 5)
        others = torch.randn(8, 6).T, torch.randn(49)[1:].view(6, 8)
        for grad in (torch.randn(6, 8), *others):
            launched.clear()
            check_linear(grad, x, weight)
            assert launched
    launched.clear()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    check_linear(grad, x, weight)
    assert launched


def test_tensors_that_were_one_in_the_first_call_are_told_apart(launched, triton_device):
    with triton_device:
        square = torch.randn(8, 8)
        check_linear(square, square, square)
        check_linear(*(torch.randn(8, 8) for _ in range(3)))


def test_a_call_that_needs_a_copy_makes_it_each_time(launched, triton_device):
    from regrad.kernels.cuda import ops

    for _ in range(2):
        grad = torch.randn(2, 4, 3, 5, device=triton_device)[..., :4]
        best = grad.abs().sum((0, 2, 3)).argmax()
        assert ops.top_channels(grad, 1)[0] == best
    assert launched.count("_top_k") == 2
