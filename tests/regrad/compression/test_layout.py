import copy

import pytest
import torch
from torch import nn

import regrad
from regrad.compression.layout import memory_order
from saving import Code, step


@pytest.mark.parametrize("ones", [(), (0,), (1,), (2,), (3,), (0, 1), (0, 2), (2, 3)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_new_tensor_gets_the_strides_of_torchs_own_layouts(ones, layout):
    shape = [1 if dim in ones else dim + 2 for dim in range(4)]
    tensor = torch.empty(shape, memory_format=layout)
    assert torch.empty_permuted(shape, memory_order(tensor)).stride() == tensor.stride()


IMAGES = {
    "batched first": lambda: torch.randn(1, 8, 8, 4).permute(0, 3, 1, 2),
    "batched last": lambda: torch.randn(8, 8, 4).permute(2, 0, 1)[None],
    "cropped": lambda: torch.randn(9, 9, 4).permute(2, 0, 1)[None, :, 1:, 1:],
    "one row": lambda: torch.randn(3, 4, 8).mT.contiguous().mT[:, :, None],
}


@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize("conv", [False, True], ids=["bare", "conv"])
def test_batch_norm_gets_the_right_gradient_beside_a_dimension_of_size_1(image, conv):
    x, first = image(), nn.Conv2d(4, 4, 1, bias=False) if conv else nn.Identity()
    layers = nn.Sequential(first, nn.BatchNorm2d(4))
    # The layer must get the very strides, which a clone of the input would not always keep.
    model = Code(lambda scale, layers: layers(x.to(scale)) * scale, layers)
    reference = Code(lambda scale, layers: layers(x.to(scale).contiguous()) * scale, layers)
    scale = torch.randn(x.shape)
    true = step(copy.deepcopy(reference).double(), scale.double())
    with regrad.apply(model, regrad.CompressSaved(bits=8)):
        found = step(model, scale)
    for ours, wanted in zip(found, true, strict=True):
        assert (ours - wanted).norm() <= 0.03 * wanted.norm()
