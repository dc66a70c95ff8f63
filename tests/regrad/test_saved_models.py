"""Models as earlier releases saved them. Each file is (model, input, its output then)."""

from pathlib import Path

import torch
from torch import nn

import regrad


def load(name):
    return torch.load(Path(__file__).with_name("stored") / name, weights_only=False).values()


def test_a_pruned_model_of_release_0_1_that_had_rules_and_held_their_handles():
    model, x, output = load("model_1.pt")
    torch.testing.assert_close(model(x), output)  # its copies carried no rule
    assert [type(handle.rule).__name__ for handle in model.handles] == [
        *("StraightThrough", "TopK", "CompressSaved", "PrunedWeights", "Mask")
    ]
    assert all("(removed)" in str(handle) for handle in model.handles)

    values = torch.tensor([-0.5, 2.0], requires_grad=True)
    signs = model.binarise(values)
    assert (signs.tolist(), torch.autograd.grad(signs.sum(), values)[0].tolist()) == (
        [-1, 1],
        [1, 0],
    )

    with regrad.apply(model, regrad.TopK(k=1), method="fused_cpu"):
        model(x[:1]).sum().backward()
    assert model[2].bias.grad.count_nonzero() == 1
    plan = regrad.prune_filters(model, x, 0.5)
    plan.apply(fresh := nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    fresh.load_state_dict(model.state_dict())


def test_a_model_of_release_0_2_that_carries_its_rules():
    model, x, output = load("model_2.pt")
    torch.testing.assert_close(model(x), output)
    regrad.apply(model, regrad.TopK(k=1)).remove()
    assert not torch.allclose(model(x), output)
