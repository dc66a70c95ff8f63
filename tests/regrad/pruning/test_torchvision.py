"""torchvision's families, narrow where their builders allow it."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import models
from torchvision.models import efficientnet, regnet, resnet, vgg

import regrad
from pruning_reference import size
from sweeps import sweep


def narrow_vgg():
    with torch.device("meta"):  # the head is for 512 channels, and has 120 million weights
        model = vgg.VGG(None, init_weights=False)
    widths = [width if width == "M" else width // 8 for width in vgg.cfgs["A"]]
    model.features = vgg.make_layers(widths, batch_norm=True)
    for index, sizes in {0: (64 * 7 * 7, 64), 3: (64, 64), 6: (64, 10)}.items():
        model.classifier[index] = torch.nn.Linear(*sizes)
    return model


def narrow_efficientnet():
    blocks, last = efficientnet._efficientnet_conf(
        "efficientnet_b0", width_mult=0.25, depth_mult=0.5
    )
    return models.EfficientNet(blocks, 0.2, num_classes=10, last_channel=last)


def narrow_regnet():
    blocks = regnet.BlockParams([1, 2], [32, 64], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(blocks, num_classes=10)


FAMILIES = {
    "resnet": lambda: models.ResNet(resnet.BasicBlock, [2, 1, 1, 1], 10),
    "resnext": lambda: models.ResNet(resnet.Bottleneck, [1] * 4, 10, groups=8, width_per_group=4),
    "vgg": narrow_vgg,
    "densenet": lambda: models.DenseNet(8, (2, 3, 3, 2), 16, drop_rate=0.1, num_classes=10),
    "mobilenet_v2": lambda: models.mobilenet_v2(num_classes=10, width_mult=0.25),
    "mobilenet_v3": lambda: models.mobilenet_v3_small(num_classes=10, width_mult=0.5),
    "efficientnet": narrow_efficientnet,
    "regnet": narrow_regnet,
    "googlenet": lambda: models.googlenet(num_classes=10, aux_logits=True, init_weights=False),
}


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["resnet", "densenet", "regnet"]))
def test_three_rounds_with_training_between_reload_with_the_same_output(family, tmp_path):
    model, x, labels = FAMILIES[family](), torch.randn(2, 3, 32, 32), torch.tensor([3, 7])
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def train():
        optimizer.zero_grad()
        outputs = tree_leaves(model(x))
        sum(torch.nn.functional.cross_entropy(logits, labels) for logits in outputs).backward()
        optimizer.step()

    train()
    for _ in range(3):
        before = size(model)
        plan = regrad.prune_filters(model, x, 0.3, optimizer=optimizer)
        assert size(model) < 0.7 * before
        train()
    assert {int(optimizer.state[p]["step"]) for p in model.parameters()} == {4}

    plan.save(tmp_path / "plan.json")
    fresh = FAMILIES[family]()
    regrad.load_plan(tmp_path / "plan.json").apply(fresh)
    fresh.load_state_dict(model.state_dict())
    output = model.eval()(x)
    assert output.shape == (2, 10)
    assert torch.equal(fresh.eval()(x), output)
