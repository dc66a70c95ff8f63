import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from regrad import Sample
from regrad.testing import oracle


def draws(rule, grad, count):
    return torch.stack([rule.select(grad).input.of(grad) for _ in range(count)])


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        # 8 is capped, and the others share what is left of 3 places: the cut is 4 / 2.
        (Sample(0.5), [1, 0.5, 0.5, 0, 0.75, 0.25]),
        (Sample(0.9), [1, 1, 1, 0, 1, 1]),
        # With a cut of 2, Σ size·(2 − size) = 3.5, and Σ size² = 68.5.
        (Sample(variance=3.5 / 68.5), [1, 0.5, 0.5, 0, 0.75, 0.25]),
    ],
)
def test_worked_example(rule, wanted):
    grad = torch.tensor([[8, -1, 1], [0, 1.5, -0.5]])
    assert rule.probabilities(grad)[0].flatten().tolist() == pytest.approx(wanted)


def test_worked_example_of_positions():
    grad = torch.tensor([[3.0, 4], [0, 1], [-1, 0], [0, 3]])
    for_input, for_weight = Sample(0.25, 0.75, "position").probabilities(grad)
    assert for_input.flatten().tolist() == pytest.approx([0.5, 0.1, 0.1, 0.3])
    assert for_weight.flatten().tolist() == pytest.approx([1, 0.5, 0.5, 1])


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=4),
    st.sampled_from(["element", "position"]),
    st.floats(0.01, 1),
    st.sampled_from(["keep", "variance"]),
)
def test_probabilities_equal_those_found_by_bisection(shape, scope, amount, knob):
    torch.manual_seed(sum(shape))
    grad = torch.randn(shape) * (3 * torch.randn(shape)).exp() * (torch.rand(shape) < 0.8)
    found = Sample(scope=scope, **{knob: amount}).probabilities(grad)[0]
    wanted = oracle.sample_probabilities(grad, scope, **{knob: amount})
    torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("scope", ["element", "position"])
def test_the_mean_is_the_gradient_and_the_variance_is_the_budget(scope):
    grad = torch.randn(5, 3, 4, 4) * torch.randn(5, 1, 4, 4).exp()
    found = draws(Sample(variance=0.5, scope=scope), grad, 2000)
    variance = (found - grad).square().mean(0).sum()
    assert float(variance / grad.square().sum()) == pytest.approx(0.5, rel=0.03)
    assert (found.mean(0) - grad).square().sum() < 2 * variance / len(found)


def test_errors_cancel_along_a_channel():
    """Independent coins would leave each sum off by about five kept entries."""
    grad = torch.rand(4, 3, 16, 16) - 0.5
    found = draws(Sample(0.1), grad, 20)
    assert (found - grad).flatten(3).cumsum(3).abs().max() <= found.abs().max() * 1.001


@pytest.mark.parametrize("scope", ["element", "position"])
def test_a_share_of_one_is_exact_and_overflows_are_kept(scope):
    grad = torch.randn(6, 4, 3) * 1e-30
    assert torch.equal(draws(Sample(1, scope=scope), grad, 1)[0], grad)
    grad[0, 0, 0], grad[5, 1, 2] = math.nan, -math.inf
    found = draws(Sample(0.01, scope=scope), grad, 5)
    assert torch.equal(found.isfinite(), grad.isfinite().expand_as(found))


def test_the_sample_does_not_depend_on_the_loss_scale():
    grad, rule = torch.randn(6, 4, 30), Sample(0.1)
    torch.manual_seed(1)
    plain = draws(rule, grad, 1)
    torch.manual_seed(1)
    assert torch.equal(draws(rule, grad * 2**16, 1), plain * 2**16)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either keep"),
        ({"keep": 0.1, "variance": 1}, "either keep"),
        ({"keep": 0.1, "weight_keep": 0}, "weight_keep is a fraction"),
        ({"variance": 0}, "positive"),
        ({"variance": math.nan}, "positive"),
        ({"variance": "low"}, "number"),
        ({"keep": 0.1, "scope": "positions"}, "Did you mean 'position'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Sample(**settings)
