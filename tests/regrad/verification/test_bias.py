"""Samplers whose every single draw looks right, and whose probabilities are slightly wrong."""

import pytest
import torch
from torch import nn

import regrad
from regrad import Sample
from regrad.rules import sample

CROSSINGS = sample._crossings
FAULTS = {
    "2% too few": lambda steps, starts, n: CROSSINGS(0.98 * steps, starts, n),
    "prefers positives": lambda steps, starts, n: CROSSINGS(steps + 0.02 * steps.abs(), starts, n),
    "drops the smallest": lambda steps, starts, n: CROSSINGS(
        steps * (steps.abs() > 0.02), starts, n
    ),
    "starts in the lower half": lambda steps, starts, n: CROSSINGS(steps, starts // 2, n),
    "never draws anew": lambda steps, starts, n: CROSSINGS(steps, starts * 0, n),
}


def report(rule=Sample(0.1), method="function"):  # noqa: B008
    return regrad.verify(nn.Conv2d(2, 32, 1), rule, torch.randn(16, 2, 16, 16), method=method)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_small_bias_fails(fault, monkeypatch):
    monkeypatch.setattr(sample, "_crossings", FAULTS[fault])
    assert "biased" in report().reason


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu", "fused_select"])
@pytest.mark.parametrize("rule", [Sample(0.1, 0.3), Sample(variance=1, scope="position")], ids=str)
def test_the_methods_pass(method, rule):
    assert report(rule, method).ok


def test_tiny_layers_raise_no_false_alarm():
    for _ in range(20):
        assert regrad.verify(nn.Linear(2, 3), Sample(0.05), torch.randn(2, 2)).ok


def test_the_added_variance_stands_beside_that_between_batches():
    """With independent inputs, both are sums over dL/dy's entries, in the ratio of the budget."""
    (layer,) = regrad.verify(nn.Linear(64, 64), Sample(variance=0.5), torch.randn(256, 64)).layers
    assert layer.batch_variance == pytest.approx(256 * 64 * 64, rel=0.1)
    assert layer.added_variance / layer.batch_variance == pytest.approx(0.5, rel=0.15)
