import pytest
import torch

from regrad.kernels import cpu

STARTS = torch.arange(8, dtype=torch.int32).view(2, 4)
SELECTORS = {
    "top-k": cpu.SelectionArgs("example", 3),
    "sample": cpu.SelectionArgs("element", 0, STARTS, 1, None, 0.5),
}
LAYERS = {
    "linear": ((2, 4), (2, 6), (4, 6), cpu.ConvSettings((), (), ())),
    "grouped": (
        (2, 4, 3, 3),
        (2, 6, 5, 5),
        (4, 3, 3, 3),
        cpu.ConvSettings((2, 2), (1, 1), (1, 1), 2),
    ),
}


def channels_last(shape):
    return torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("make", [torch.randn, channels_last])
@pytest.mark.parametrize("selector", SELECTORS.values(), ids=SELECTORS)
def test_selection_passes_opcheck(selector, make):
    results = torch.library.opcheck(torch.ops.regrad.cpu_select, (make((2, 4, 3, 3)), *selector))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("layer", "selector", "make", "needs"),
    [
        ("linear", "top-k", torch.randn, [True, True, True]),
        ("grouped", "sample", channels_last, [True, True, False]),
        ("grouped", "top-k", torch.randn, [False, True, False]),
    ],
)
def test_backward_passes_opcheck(layer, selector, make, needs):
    *shapes, window = LAYERS[layer]
    arguments = (*map(make, shapes), needs, *window, *SELECTORS[selector])
    results = torch.library.opcheck(torch.ops.regrad.cpu_backward, arguments)
    assert set(results.values()) == {"SUCCESS"}
