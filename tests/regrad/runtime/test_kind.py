"""A new kind of rule needs no change to the runtime or to verify."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import regrad
from regrad.methods.auto import Choice
from regrad.runtime.kind import KINDS, BlockKind, LayerKind
from regrad.verification.checks import CHECKS, Checked
from regrad.verification.report import Finding


@dataclass
class Scale(regrad.Rule):
    factor: float


class Frozen(regrad.Rule):
    pass


class Scaling(LayerKind):
    """Takes over the linear map, and scales dL/dx."""

    depth, replaces_backward = 45, True

    def run(self, requests, call, inner):
        def linear_map(caught):
            x, factor = caught.input, requests[0].rule.factor
            return caught._replace(input=x.detach() + factor * (x - x.detach())).run()

        call.linear_map = linear_map
        return inner()


class Freezing(BlockKind):
    depth = 5

    def run(self, request, inner):
        with torch.no_grad():
            return inner()

    def choice(self, group, name):
        return Choice("no_grad", "builds no graph")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KINDS.by_type, Scale, Scaling())
    monkeypatch.setitem(KINDS.by_type, Frozen, Freezing())


def test_a_kind_that_owns_the_linear_map_nests_with_the_others():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with regrad.apply(layer, Scale(3)), regrad.apply(layer, regrad.Mask(torch.tensor([1.0, 0]))):
        layer(x).sum().backward()
        with pytest.raises(regrad.Unsupported, match="already has a Scale"):
            regrad.apply(layer, Scale(2))
    torch.testing.assert_close(x.grad, 3 * layer.weight[0])


def test_a_kind_around_a_block_brings_its_own_check(monkeypatch):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2)
    with regrad.apply(model, Frozen(), "0") as handle:
        model(x).sum().backward()
    assert model[0].weight.grad is None and handle.methods == {"0": "no_grad"}

    with pytest.raises(TypeError, match="no check for Frozen"):
        regrad.verify(model, Frozen(), x, "0")

    def check(handle, step, dense):
        ours = step()
        problem = "" if ours.by_layer["0"] is None else "it learns"
        return Checked(ours, {"0": Finding("no_grad", 0.0, problem)}, [])

    monkeypatch.setitem(CHECKS.by_type, Frozen, check)
    assert regrad.verify(model, Frozen(), x, "0").ok
