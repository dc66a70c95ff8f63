"""Fused attention written out, so that its softmax can have another gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regrad._torch.dispatch import stock_attention
from regrad.errors import Unsupported


def attention(
    softmax: Callable[[Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, with the gradient of its formula under the given softmax."""
    if query.is_nested:
        raise Unsupported("override of softmax: attention on nested tensors has none to override")
    # No fused kernel tells which weights it dropped, so with dropout the formula gives the value.
    stock = None
    if not dropout_p:
        stock = stock_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        ).detach()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)  # such a query gives zeros, not NaN
    weights = softmax(scores.masked_fill(blind, 0)).masked_fill(blind, 0)
    result = torch.dropout(weights, dropout_p, True).to(value.dtype) @ value
    return result if stock is None else _WithValue.apply(result, [stock])


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, value: list[Tensor]) -> Tensor:
        return value[0]  # in a list, so that autograd does not take it for an input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
