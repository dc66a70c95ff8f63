import pytest
import torch
from torch import nn

from regrad_bench.tasks.classification import ImageWorkload


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(5, 4), nn.Linear(64, 5)

    def forward(self, x):
        return self.head(self.body(x.flatten(1)))


@pytest.fixture
def stepped(make_workload, monkeypatch):
    """Each parameter before a step with a constant gradient, and its change."""
    monkeypatch.setattr(ImageWorkload, "new_model", lambda _: HeadFirst())

    def step(gradient, **flags):
        workload = make_workload(**flags)
        model = workload.model()
        before = {name: each.detach().clone() for name, each in model.named_parameters()}
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        workload.optimizer(model).step()
        return {name: (before[name], before[name] - it) for name, it in model.named_parameters()}

    return step


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "adam"])
def test_the_head_is_the_last_layer_to_run(stepped, optimizer):
    moves = stepped(1.0, optimizer=optimizer, lr=0.01, head_lr=0.5, weight_decay=0)
    for name, (_, change) in moves.items():
        torch.testing.assert_close(change, torch.full_like(change, 0.5 if "head" in name else 0.01))


@pytest.mark.parametrize(
    ("flags", "of_weights", "of_biases"),
    [
        ({"optimizer": "adamw"}, 0.01, 0),
        ({"optimizer": "adamw", "weight_decay": 0.2}, 0.2, 0),
        ({}, 5e-4, 5e-4),
        ({"weight_decay": 0}, 0, 0),
    ],
)
def test_weight_decay(stepped, flags, of_weights, of_biases):
    for name, (before, change) in stepped(0.0, lr=0.5, **flags).items():
        decay = of_weights if "weight" in name else of_biases
        torch.testing.assert_close(change, 0.5 * decay * before, atol=1e-7, rtol=1e-3)


def test_adamw_has_its_own_usual_rate(make_jobs):
    jobs = make_jobs(optimizer=["sgd", "adamw"]) + make_jobs(optimizer="adamw", lr=0.05)
    assert [job.cell.recipe.lr for job in jobs] == [0.05, 1e-3, 0.05]
