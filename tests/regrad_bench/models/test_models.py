import pytest
import torch
import torchvision
from torch import nn

from regrad_bench.errors import UserError
from regrad_bench.models import build_model, model_names

# The smallest of each family. MaxViT needs 224 px, and RegNet cannot be built on the meta device.
FAMILIES = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 mnasnet0_5 mobilenet_v2 mobilenet_v3_small resnet18 resnext50_32x4d shufflenet_v2_x0_5
squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_16 wide_resnet50_2 small_cnn mlp""".split()  # noqa: SIM905
CASES = [
    *((name, 32, "meta") for name in FAMILIES),
    ("maxvit_t", 224, "meta"),
    ("regnet_y_400mf", 32, "cpu"),
]


def cifar(name, size=32):
    return build_model(name, num_classes=10, channels=3, size=size)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("name", "size", "device"), CASES)
def test_each_family_gives_logits_in_train_mode(name, size, device):
    with torch.device(device):
        model = build_model(name, num_classes=7, channels=1, size=size)
        assert model.training
        with torch.no_grad():
            assert model(torch.zeros(2, 1, size, size)).shape == (2, 7)


def test_resnet18_on_small_images_is_the_cifar_resnet18():
    model = cifar("resnet18")
    assert count_parameters(model) == 11_173_962
    shapes = []
    for stage in (model.layer1, model.layer4):
        stage.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[1:]))
    model(torch.randn(2, 3, 32, 32))
    assert shapes == [(64, 32, 32), (512, 4, 4)]


@pytest.mark.parametrize("name", ["resnet18", "vgg11_bn"])
def test_on_large_images_the_model_is_torchvisions(name):
    with torch.device("meta"):
        assert str(cifar(name, 65)) == str(torchvision.models.get_model(name, num_classes=10))


def test_vgg_on_small_images_has_a_small_head_five_pools_and_initialised_weights():
    model = cifar("vgg11_bn")
    assert count_parameters(model) == 9_231_114
    assert sum(isinstance(layer, nn.MaxPool2d) for layer in model.features) == 5
    convolution, norm = model.features[4:6]
    assert convolution.weight.std().item() == pytest.approx((2 / (128 * 9)) ** 0.5, rel=0.02)
    assert not convolution.bias.any()
    assert (norm.weight == 1).all()
    assert (norm.running_var == 1).all()


def test_the_small_models_have_their_stated_widths():
    def widths(name, kind):
        return [len(layer.weight) for layer in cifar(name) if isinstance(layer, kind)]

    assert widths("small_cnn", nn.Conv2d) == [16, 32, 64, 64, 128, 128]
    assert widths("mlp", nn.Linear) == [500, 500, 10]


def test_a_seed_fixes_the_weights_and_building_trains_nothing():
    states = []
    for _ in range(2):
        torch.manual_seed(3)
        states.append(cifar("small_cnn").state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[0]["bn1.num_batches_tracked"] == 0


@pytest.mark.parametrize(
    ("name", "size"), [("vgg11", 16), ("vit_b_16", 40), ("maxvit_t", 32), ("small_cnn", 2)]
)
def test_a_size_that_a_model_cannot_take_is_named(name, size):
    with torch.device("meta"), pytest.raises(UserError, match=f"{name}' cannot run on {size} px"):
        cifar(name, size)


def test_only_classifiers_are_models_and_a_typo_gets_the_near_one():
    assert not {"fcn_resnet50", "r3d_18", "quantized_resnet18"} & set(model_names())
    with pytest.raises(UserError, match="Did you mean 'resnet18'"):
        cifar("resnet-18")
