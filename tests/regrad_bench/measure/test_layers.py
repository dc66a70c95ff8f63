import pytest
import torch
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.measure.layers import hidden_layers, match_layers


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.stem = nn.Conv2d(1, 4, 3)
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.mix(self.stem(x).mean((2, 3))))


def test_the_output_layer_is_the_last_to_run_not_the_last_registered():
    model = HeadFirst()
    assert hidden_layers(model, torch.randn(2, 1, 5, 5)) == ["stem", "mix"]
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("patterns", "names"),
    [(["conv"], ["stem"]), (["linear"], ["head", "mix"]), (["m*", "conv", "mix"], ["stem", "mix"])],
)
def test_patterns_are_types_or_globs_and_add_up(patterns, names):
    assert match_layers(HeadFirst(), patterns) == names


def test_a_pattern_that_misses_is_not_hidden_by_one_that_hits():
    with pytest.raises(UserError, match="stem"):
        match_layers(HeadFirst(), ["mix", "stme"])
