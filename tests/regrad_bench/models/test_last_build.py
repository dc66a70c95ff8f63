from unittest.mock import Mock

import torch
from torch import nn

from regrad_bench.models import last_build


def seeded(seed, build, *args):
    torch.manual_seed(seed)
    return build(*args), torch.rand(3)


def test_a_copy_cannot_be_told_from_a_build():
    build = Mock(wraps=nn.Linear)
    for seed, width in (0, 4), (0, 4), (0, 4), (1, 4), (1, 5):
        model, drawn = seeded(seed, last_build.built_once, build, 3, width)
        wanted, next_numbers = seeded(seed, nn.Linear, 3, width)
        assert model.weight.equal(wanted.weight) and drawn.equal(next_numbers)
        model.weight.detach().zero_()
    assert build.call_count == 3


def test_a_large_model_is_not_kept(monkeypatch):
    monkeypatch.setattr(last_build, "MOST_BYTES", 10)
    build = Mock(wraps=nn.Linear)
    for _ in range(2):
        seeded(0, last_build.built_once, build, 3, 4)
    assert build.call_count == 2
