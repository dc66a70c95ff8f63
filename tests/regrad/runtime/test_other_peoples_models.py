"""Models and a loop that we did not write, against the same rules put on by hand."""

import copy

import pytest
import torch
from torch import nn

import regrad
from loop_cases import by_everything, to_eighths
from regrad import Mask, Stop, StraightThrough, TopK
from regrad.testing import oracle

TRANSFORMER = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def timm_resnet():
    from timm.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, (1, 1, 1, 1), 5, channels=(4, 4, 8, 8), zero_init_last=False)
    return model, torch.randn(4, 3, 64, 64)


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=8, patch_size=4, num_labels=5, **TRANSFORMER)
    return ViTForImageClassification(config), torch.randn(4, 3, 8, 8)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=20, num_labels=5, **TRANSFORMER)
    return BertForSequenceClassification(config), torch.randint(1, 20, (4, 6))


def loss(output):
    return getattr(output, "logits", output).sin().sum()


def gradients(model, x):
    torch.manual_seed(1)
    loss(model(x)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def top_k_by_hand(layer, _, output):
    output = output.clone()
    output.register_hook(lambda grad: oracle.top_k(layer, grad, keep=0.5))
    return output


# One test, so that under pytest-xdist one process pays for the imports.
def test_timm_and_hugging_face_models():
    for build in timm_resnet, vit, bert:
        model, x = build()
        for rule in TopK(keep=0.5), StraightThrough(to_eighths), Stop("weight"):
            assert regrad.verify(model, rule, x, loss=loss).ok, (build, rule)
        biased = [name for name, m in regrad.select_layers(model).items() if m.bias is not None]
        assert regrad.verify(model, Mask(by_everything, "weight_grad"), x, biased, loss=loss).ok

        twin = copy.deepcopy(model.double())
        x = x.double() if x.is_floating_point() else x
        for layer in regrad.select_layers(twin).values():
            layer.weight.data = to_eighths(layer.weight.data + 1 / 32)
            layer.weight.register_hook(lambda grad, layer=layer: grad * (layer.weight > 0))
            layer.register_forward_hook(top_k_by_hand)
        with (
            regrad.apply(model, StraightThrough(lambda weight: to_eighths(weight + 1 / 32))),
            regrad.apply(model, TopK(keep=0.5)),
            regrad.apply(model, Mask(lambda ctx: ctx.weight > 0, "weight_grad")),
        ):
            torch.testing.assert_close(gradients(model, x), gradients(twin, x))


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_trainer_equals_a_plain_loop(tmp_path):
    import lightning

    free = torch.rand(6, 4) < 0.5
    batches = list(torch.randn(8, 3, 4))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6))

        def training_step(self, batch):
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            regrad.apply(self, TopK(k=3))
            regrad.apply(self, Mask(lambda ctx: free, "weight_grad"), "net.0").hold(optimizer)
            return optimizer

    module = Module()
    twin, before = copy.deepcopy(module.net), module.net[0].weight.detach().clone()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
        **quiet,
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))

    optimizer = torch.optim.AdamW(twin.parameters(), 0.05)
    for layer in twin[::2]:
        layer.register_forward_hook(top_k_by_hand)
    for index, batch in enumerate(batches):
        (twin(batch).square().sum() / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            twin[0].weight.data[~free] = before[~free]
    assert torch.equal(module.net[0].weight[~free], before[~free])
    torch.testing.assert_close(module.net.state_dict(), twin.state_dict())
