import pytest
import torch
from torch import nn

import regrad
from regrad import PrunedWeights, Sample, TopK

IMAGES = (2, 32, 8, 8)


@pytest.mark.parametrize(
    ("layer", "shape", "rule", "method"),
    [
        (nn.Conv2d(32, 8, 3), IMAGES, TopK(keep=0.05), "fused_cpu"),
        (nn.Conv2d(32, 8, 3), IMAGES, TopK(keep=0.9), "fused_select"),
        (nn.Conv2d(32, 8, 3), IMAGES, TopK(k=500), "fused_select"),
        (nn.Conv2d(32, 8, 3), IMAGES, TopK(keep=0.5, scope="channel"), "function"),
        (nn.Conv2d(32, 8, 3, groups=2), IMAGES, TopK(keep=0.05), "fused_select"),
        (nn.Conv2d(32, 32, 3, groups=32), IMAGES, TopK(keep=0.05), "fused_cpu"),
        (nn.Conv2d(32, 32, 3, groups=32), IMAGES, Sample(variance=0.1), "fused_select"),
        (nn.Conv2d(32, 8, 3).double(), IMAGES, TopK(keep=0.05), "function"),
        (nn.Conv2d(32, 8, 3), IMAGES, PrunedWeights(0.5), "function"),
        (nn.Linear(64, 64), (128, 64), TopK(k=4), "fused_cpu"),
        (nn.Linear(64, 64), (128, 64), TopK(k=4, scope="channel"), "function"),
        (nn.BatchNorm2d(32), IMAGES, TopK(keep=0.05), "hooks"),
    ],
)
def test_choice(layer, shape, rule, method):
    x = torch.randn(shape, dtype=layer.weight.dtype)
    state = torch.get_rng_state()
    with regrad.apply(layer, rule, layers=type(layer)) as handle:
        output = layer(x)
        assert torch.equal(state, torch.get_rng_state())
        output.sum().backward()
    assert handle.methods == {"": method}
    assert isinstance(rule, Sample) or torch.equal(state, torch.get_rng_state())


def test_auto_follows_a_new_dtype_and_a_named_method_refuses_it():
    layer = nn.Conv2d(32, 8, 3)
    with regrad.apply(layer, TopK(keep=0.05)) as handle:
        layer.double()(torch.randn(IMAGES).double())
        assert "float64" in str(handle)
    with regrad.apply(layer.float(), TopK(keep=0.05), method="fused_cpu"):
        layer.double()
        with pytest.raises(regrad.Unsupported, match=r"float64\. Use hooks or function"):
            layer(torch.randn(IMAGES).double())
