"""`verify(forward=...)`: a step that is written as `loss(model, batch)`."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrad
from planted import FAULTS
from regrad.methods import METHODS

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(16) % 4
RULE = regrad.TopK(keep=0.25)


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


class Keywords(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, *, x, y=None):
        logits = super().forward(x)
        return {"logits": logits} | ({} if y is None else {"loss": F.cross_entropy(logits, y)})


def step(model, batch):
    batch = vars(batch) if isinstance(batch, Batch) else batch
    return F.cross_entropy(model(x=batch["x"].mul_(2))["logits"], batch["y"])


@pytest.mark.parametrize("container", [dict, UserDict, Batch])
def test_a_step_on_any_batch_gives_the_report_of_the_plain_call(container):
    model, x = Keywords(), X.clone()
    found = regrad.verify(model, RULE, container(x=x, y=Y), forward=step)
    wanted = regrad.verify(nn.Sequential(*model), RULE, 2 * X, loss=lambda y: F.cross_entropy(y, Y))
    assert found.ok
    assert found == wanted
    assert torch.equal(x, X)


def test_a_planted_fault_fails_under_forward(monkeypatch):
    name, fault = next(iter(FAULTS.items()))
    monkeypatch.setitem(METHODS, name, fault)
    assert not regrad.verify(Keywords(), RULE, {"x": X, "y": Y}, method=name, forward=step).ok


def test_a_model_that_computes_its_loss_has_no_batch_variance():
    report = regrad.verify(Keywords(), RULE, (X, Y), forward=lambda m, x, y: m(x=x, y=y)["loss"])
    assert report.ok
    assert [layer.batch_variance for layer in report.layers] == [None, None]
    assert all(layer.added_variance > 0 for layer in report.layers)


def test_forward_may_enter_the_model_by_another_method():
    report = regrad.verify(Keywords(), RULE, X, forward=lambda model, x: model[0](x))
    assert (report.ok, report.bypassed) == (True, ["2"])
    assert report.layers[0].batch_variance > 0
