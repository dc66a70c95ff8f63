import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from regrad import TopK
from regrad.testing import oracle

GRAD = torch.tensor([[[1.0, -5, 2], [4, 0, -3]], [[-1, 1, 1], [0.5, 9, 0]]])


def sparse(rule, grad):
    return rule.select(grad).input.of(grad)


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (TopK(k=2), [[[0, -5, 0], [4, 0, 0]], [[-1, 0, 0], [0, 9, 0]]]),
        (TopK(k=2, scope="map"), [[[0, -5, 2], [4, 0, -3]], [[-1, 1, 0], [0.5, 9, 0]]]),
        (TopK(keep=0.5, scope="channel"), [[[0, 0, 0], [4, 0, -3]], [[0, 0, 0], [0.5, 9, 0]]]),
        (TopK(keep=0.001), [[[0, -5, 0], [0, 0, 0]], [[0, 0, 0], [0, 9, 0]]]),
        (TopK(k=100), GRAD.tolist()),
    ],
)
def test_worked_example(rule, wanted):
    assert sparse(rule, GRAD).tolist() == wanted


@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.sampled_from(["example", "map", "channel"]),
    st.floats(0.01, 1),
    st.integers(0, 1000),
)
def test_equals_a_stable_sort_on_ties_and_non_finite_values(shape, scope, keep, seed):
    values = torch.tensor([0, 0, 1, -1, 2, -2, 0.5, math.inf, -math.inf, math.nan])
    grad = values[torch.randint(10, shape, generator=torch.Generator().manual_seed(seed))]
    kept = TopK(keep=keep, scope=scope).select(grad).input.mask
    assert torch.equal(kept.expand(shape), oracle.top_k_mask(grad, scope, keep))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either keep"),
        ({"keep": 0.1, "k": 2}, "either keep"),
        ({"keep": 5}, r"fraction in \(0, 1\]"),
        ({"keep": 0}, "fraction"),
        ({"keep": math.nan}, "fraction"),
        ({"keep": "0.1"}, "number"),
        ({"k": 0}, "at least 1"),
        ({"k": 0.1}, "use keep"),
        ({"k": 1, "scope": "chanel"}, "Did you mean 'channel'"),
        ({"k": 1, "dense_bias": "no"}, "True or False"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TopK(**settings)
