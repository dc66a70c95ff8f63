import pytest
import torch
from torch import nn

import regrad
from regrad.compression import packed
from regrad_bench.measure.memory import footprint
from regrad_bench.tasks.classification import ImageBatch


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_peak_of_a_stem_is_two_activations_where_unpacking_whole_needs_three(
    monkeypatch, layout
):
    monkeypatch.setattr(packed, "CPU_SLICE", 2**14)
    stem = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(memory_format=layout)
    batch = ImageBatch(torch.randn(32, 1, 32, 32).to(memory_format=layout), torch.arange(32) % 16)
    activation = 16 * batch.images.nbytes
    with regrad.apply(model, regrad.CompressSaved(bits=4)):
        assert footprint(model, batch).peak_bytes < 2.5 * activation
