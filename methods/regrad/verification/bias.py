"""The test of a random rule for bias.

Replay has shown that the gradients follow from the kept entries divided by their probabilities.
They are then unbiased exactly if each entry is kept as often as its probability says.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from regrad.rules.base import Selection

DRAWS = 32
LIMIT = 7.0  # standard errors; by Student's t, an unbiased method fails once in ten million tests


def bias_score(
    grad: Tensor, probabilities: tuple[Tensor, Tensor], draw: Callable[[], Selection]
) -> float:
    """How many standard errors the draws lie from their probabilities, at worst.

    Three statistics of d = kept − p have mean zero without bias: Σ d shows too many or too few,
    Σ sign·d a preference for one sign, and Σ d·d′ over two draws a bias in any direction.
    """
    nonzero = grad != 0
    signs = [grad.sum_to_size(p.shape).sign().nan_to_num(0) for p in probabilities]
    rows, before = [], [torch.zeros_like(p) for p in probabilities]
    for _ in range(DRAWS):
        surplus = [
            ((pick.mask & nonzero).sum_to_size(p.shape) > 0).to(p.dtype) - p
            for pick, p in zip(draw(), probabilities, strict=True)
        ]
        terms = zip(surplus, signs, before, strict=True)
        rows.append([float((d * by).sum()) for d, sign, last in terms for by in (1, sign, last)])
        before = surplus
    return standard_errors(rows)


def standard_errors(rows: list[list[float]]) -> float:
    """How far from zero the worst column's mean lies. There is a row for each draw."""
    statistics = torch.tensor(rows, dtype=torch.float64)
    # One entry's worth of variance stands in for events too rare to have been seen.
    errors = (statistics.var(0) + 1).sqrt() / math.sqrt(DRAWS)
    return float((statistics.mean(0).abs() / errors).max())
