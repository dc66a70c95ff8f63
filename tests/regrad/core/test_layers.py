import pytest
from torch import nn
from torchvision.models import resnet18

from regrad import select_layers

MODEL = resnet18()


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("layer1.*", ["layer1.0.conv1", "layer1.0.conv2", "layer1.1.conv1", "layer1.1.conv2"]),
        ("bn1", ["bn1"]),
        (nn.MaxPool2d, ["maxpool"]),
        ([nn.Linear, "conv1", "fc"], ["conv1", "fc"]),
        (lambda name, module: getattr(module, "kernel_size", 0) == (7, 7), ["conv1"]),
    ],
)
def test_selectors(layers, names):
    assert list(select_layers(MODEL, layers)) == names


def test_none_means_every_linear_and_convolution_the_model_included():
    assert len(select_layers(MODEL)) == 21
    assert list(select_layers(nn.Linear(1, 1))) == [""]


def test_a_shared_module_is_chosen_once_by_either_name():
    shared = nn.Linear(1, 1)
    model = nn.Sequential(shared, shared)
    assert list(select_layers(model)) == list(select_layers(model, "1")) == ["0"]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("layer1.0.cnv1", "Did you mean 'layer1.0.conv1'"),
        (["conv1", "layr3.*"], r"'layr3.\*'"),
        (nn.Conv1d, "Did you mean 'Conv2d'"),
        (lambda name, module: False, "no layer matches"),
        ([], "empty"),
        (MODEL.fc, "not Linear"),
    ],
)
def test_matching_nothing_is_an_error(layers, message):
    with pytest.raises((ValueError, TypeError), match=message):
        select_layers(MODEL, layers)
