"""Whether a tensor's stored values are ones that CompressSaved allows, and without bias."""

import math
from random import Random

import torch
from torch import Tensor

from regrad.compression.codecs import Logits, Pruned, Quantized, Standardized
from regrad.compression.layout import flat
from regrad.compression.packed import Packed
from regrad.kernels.packing import GROUP, Kernels
from regrad.verification.bias import LIMIT

_SAMPLE = 256  # groups


def storage_problem(packed: Packed, original: Tensor) -> str:
    """What is wrong with the stored values, or an empty string."""
    for number, (codec, parts, (values,)) in enumerate(packed.slices(original)):
        if isinstance(codec, Standardized):
            values, codec = codec.standardize(values), codec.inner
        values = flat(values)
        codec.decode(parts, packed.kernels, decoded := torch.empty_like(values))
        if not values.isfinite().all():
            return "an activation is NaN or inf"
        if isinstance(codec, Logits) and not _are_within_a_step(codec, values, decoded):
            return "a probability was rounded by more than a step of its logit"
        if isinstance(codec, Pruned) and not _are_largest(values, decoded, codec.count(values)):
            return "the values kept are not the largest"
        if isinstance(codec, Quantized):
            groups = _groups(values)
            if not ((_groups(decoded) - groups).abs() <= _steps(groups, codec.bits)).all():
                return "a value was rounded by more than a step"
            if number == 0 and (score := _bias_score(groups, codec.bits, packed.kernels)) > LIMIT:
                return f"the rounding is biased, by {score:.0f} standard errors"
    return ""


def _are_largest(values: Tensor, decoded: Tensor, k: int) -> bool:
    sizes = values.abs()
    return torch.equal(decoded, values.where(sizes >= sizes.topk(k).values[-1], 0))


def _are_within_a_step(codec: Logits, values: Tensor, decoded: Tensor) -> bool:
    logits, found = _groups(codec.logits(values)), _groups(decoded)
    steps, finfo = _steps(codec.finite(logits), codec.inner.bits), torch.finfo(values.dtype)
    slack = 4 * finfo.eps * found.abs() + finfo.tiny
    low, high = codec.values(logits - steps), codec.values(logits + steps)
    return bool(((low - slack <= found) & (found <= high + slack)).all())


def _groups(values: Tensor) -> Tensor:
    return torch.cat([values, values[-1].expand(-len(values) % GROUP)]).view(-1, GROUP)


def _steps(groups: Tensor, bits: int) -> Tensor:
    """The longest step that each group may have: its ends are rounded outwards to bfloat16."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    step = (high - low + low.abs() / 128) / (2**bits - 1)
    return 1.01 * step + torch.finfo(torch.float32).tiny


def _bias_score(groups: Tensor, bits: int, kernels: Kernels) -> float:
    """In standard errors, of the errors e and e′ of two passes, counted in steps.

    Without bias, Σ e and Σ e·e′ have mean zero, and e has a variance of at most 1/4. The second
    sum shows a bias in any direction, such as to the nearest level, and noise that repeats.
    """
    sample = groups[torch.arange(_SAMPLE, device=groups.device) % len(groups)]
    errors, seeds = [], Random(0)
    for _ in range(2):
        parts = kernels.quantize(sample.flatten(), bits, seeds.getrandbits(31))
        kernels.dequantize(*parts, bits, decoded := torch.empty_like(sample).flatten())
        errors.append((decoded.view_as(sample) - sample) / _steps(sample, bits))
    scores = 2 * errors[0].sum(), 4 * (errors[0] * errors[1]).sum()
    return max(abs(float(score)) for score in scores) / math.sqrt(sample.numel())
