"""The autograd Function that saves x in 8 bits, and hands each product to a set of kernels."""

import ctypes
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regrad._torch.autograd import hooks_quantize, node_name
from regrad._torch.dispatch import is_vectorized, uncached
from regrad.core.ops import Needs, Op, without_autocast
from regrad.core.tensors import base_of, is_plain, version, with_usual_strides
from regrad.errors import Unsupported
from regrad.kernels.cuda import is_capturing
from regrad.kernels.int8 import BackwardSeeds, Int8Kernels, Rounded, is_pointwise, stock
from regrad.methods.base import Call, Job, Method, blank


@dataclass
class Int8Record:
    """What the observer gets of each linear map. The backward pass fills in the last three."""

    input: Tensor
    weight: Tensor
    seed: int
    rounds_output: bool
    op: Op
    grad: Tensor | None = None
    seeds: BackwardSeeds | None = None
    products: Sequence[Tensor | None] = ()  # dL/dx and dL/dW, as the kernels gave them


class Int8Function(Method):
    """In stock ops. For a device's own kernels, subclass it and list it in `int8_ranking.py`."""

    kernels: Int8Kernels = stock

    def refusal(self, job: Job) -> str | None:
        settings = job.op or job.layer
        if getattr(settings, "groups", 1) > 1 or getattr(settings, "transposed", False):
            return "Int8 has no scales for a grouped or transposed convolution"
        return None if job.plain_tensors else "Int8 rounds only plain strided tensors"

    def run(self, call: Call) -> Tensor:
        x, weight, bias = call.input, call.weight, call.bias
        # There is nothing to round, or an error for torch to raise.
        if not (x.numel() and weight.numel()) or x.dtype != weight.dtype:
            return call.op.forward(x, weight, bias)
        saves = torch.is_grad_enabled() and weight.requires_grad
        if saves:
            _refuse_capture(call.name, self.kernels, x)
        # dL/dW is summed in float32, so under autocast it goes straight to the float32 weight.
        if call.uncast_weight is not None and is_plain(call.uncast_weight):
            weight = call.uncast_weight
        return _InEightBits.apply(x, weight, bias, call, self.kernels, saves)


class _InEightBits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        uncast: Tensor,
        bias: Tensor | None,
        call: Call,
        kernels: Int8Kernels,
        saves: bool,
    ) -> Tensor:
        op, seed = call.op, _forward_seed()
        weight = uncast if uncast is call.weight else call.weight.detach()
        settings = kernels, seed, is_pointwise(weight.shape, op)
        user = call.name, uncast.storage_offset()  # attention's projections are parts of one weight
        # CompressSaved's copy of x is no larger, and may serve other ops too.
        ctx.saves_input = saves and hooks_quantize()
        saves = saves and not ctx.saves_input
        saved = _LATEST.find(x, settings, user) if saves else None
        rounds = saves and saved is None
        if call.rounds_output:
            with uncached(), without_autocast(x):
                output, fresh = kernels.forward(x, weight, bias, op, seed if rounds else None)
                last = _is_channels_last(x) or _is_channels_last(weight)
                output = _laid_out(output.to(x.dtype), last)
        else:
            with uncached():  # first, while x is still in the cache
                fresh = kernels.round_input(x, weight.shape, op, seed) if rounds else None
            output = op.forward(x, weight, bias)
        if fresh is not None:
            _LATEST.keep(x, settings, user, saved := fresh)

        ctx.set_materialize_grads(False)
        needed = weight if ctx.needs_input_grad[0] else blank(weight, weight.shape)
        ctx.save_for_backward(*([x] if ctx.saves_input else saved or ()), needed)
        ctx.layer, ctx.op, ctx.kernels, ctx.record = call.name, op, kernels, None
        ctx.seed = seed
        ctx.input_shape, ctx.channels_last = x.shape, [*map(_is_channels_last, (x, weight))]
        if call.observer:
            operands = x.detach().clone(), weight.detach().clone()
            ctx.record = Int8Record(*operands, seed, call.rounds_output, op)
            call.observer(ctx.record)
        return output.detach()  # autograd forbids in-place ops on a view that a Function made

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        if torch.is_grad_enabled() or is_vectorized(grad):
            raise Unsupported(
                f"layer {ctx.layer!r}: Int8 rounds one gradient at a time and has no second "
                "derivative, so it takes neither batched gradients nor create_graph=True"
            )
        _refuse_capture(ctx.layer, ctx.kernels, grad)
        *parts, weight = ctx.saved_tensors
        if ctx.saves_input:
            with without_autocast(grad):
                parts = ctx.kernels.round_input(parts.pop(), weight.shape, ctx.op, ctx.seed)
        saved, needs = Rounded(*parts) if parts else None, Needs(*ctx.needs_input_grad[:3])
        seeds = BackwardSeeds(*torch.randint(2**31, (2,), device="cpu").tolist())
        with without_autocast(grad):  # autograd casts each gradient to its tensor's dtype
            *products, db = ctx.kernels.backward(
                grad, saved, ctx.input_shape, weight, ctx.op, seeds, needs
            )
        if record := ctx.record:
            record.grad, record.seeds, record.products = grad, seeds, products
        dx, dw = (
            each if each is None else _laid_out(each, last)
            for each, last in zip(products, ctx.channels_last, strict=True)
        )
        return dx, dw, db, None, None, None


NODE_NAME = node_name(_InEightBits)


class _LatestInput:
    """Layers that share an input, as attention's projections do, share its codes.

    It keeps nothing alive. A layer that comes again rounds again: that may be a new pass, before
    which a write through `x.data` or NumPy has left no trace in x's version.
    """

    def __init__(self) -> None:
        self._entry: tuple[object, set[object], list[weakref.ref[Tensor]]] = None, set(), []

    def keep(self, x: Tensor, settings: object, user: object, rounded: Rounded) -> None:
        references = [weakref.ref(tensor) for tensor in (base_of(x), *rounded)]
        self._entry = self._key(x, settings), {user}, references

    def find(self, x: Tensor, settings: object, user: object) -> Rounded | None:
        key, users, references = self._entry
        if key != self._key(x, settings) or user in users or x.is_inference():
            return None
        base, codes, scales = (reference() for reference in references)
        if base is not base_of(x) or codes is None or scales is None:
            return None
        users.add(user)
        return Rounded(codes, scales)

    @staticmethod
    def _key(x: Tensor, settings: object) -> object:
        return settings, x.data_ptr(), version(x), x.shape, x.stride(), x.dtype, x.is_neg()


_LATEST = _LatestInput()


def _refuse_capture(layer: str, kernels: Int8Kernels, tensor: Tensor) -> None:
    """Call before rounding at random. A graph would keep the seed, which is a Python number."""
    if kernels is stock and is_capturing(tensor.device):
        raise Unsupported(
            f"layer {layer!r}: under method='function', each replay of a CUDA graph would repeat "
            "one rounding, and so bias the gradient. Use method='fused_cuda', or capture no graph"
        )


def _forward_seed() -> int:
    """A hash of the generator's state, which each backward pass moves on.

    Drawing here would shift dropout between a checkpoint's two passes, of which one saves nothing.
    """
    state = torch.get_rng_state()
    return zlib.crc32(ctypes.string_at(state.data_ptr(), state.nbytes)) >> 1


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 < tensor.shape[1] <= tensor.stride(-1)


def _laid_out(batch: Tensor, channels_last: bool) -> Tensor:
    """Also in the strides of dimensions of size 1, by which the next op picks its own layout."""
    if channels_last:
        return with_usual_strides(batch.movedim(1, -1).contiguous().movedim(-1, 1))
    batch = batch.contiguous()
    return batch.view(-1).view(batch.shape) if 1 in batch.shape else batch
