"""The cosine of Int8's gradient to dense, on pretrained models: `python int8_cosine.py FOLDER`."""

import click
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torchvision import datasets, transforms

import regrad

DRAWS = 5


class Dinov2(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(self.body.config.hidden_size, classes)

    def forward(self, x):
        return self.head(self.body(x).pooler_output)


def resnet18(classes):
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)


def gradient(model, x, labels):
    model.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option("--batch", default=32)
def main(folder, batch):
    """FOLDER has a folder of images for each class. Each model gets a new head."""
    normalize = transforms.Normalize(
        timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    for build, side in (resnet18, 64), (Dinov2, 70):
        torch.manual_seed(0)
        steps = transforms.Resize((side, side)), transforms.ToTensor(), normalize
        images = datasets.ImageFolder(folder, transforms.Compose(steps))
        x, labels = next(iter(torch.utils.data.DataLoader(images, batch, shuffle=True)))
        model = build(len(images.classes)).train()
        dense = gradient(model, x, labels)
        for rule in regrad.Int8(), regrad.Int8("both"):
            with regrad.apply(model, rule, method="fused_cpu"):
                found = [
                    float(F.cosine_similarity(gradient(model, x, labels), dense, 0))
                    for _ in range(DRAWS)
                ]
            print(f"{build.__name__}, {side} px, {rule}: {min(found):.4f} to {max(found):.4f}")


if __name__ == "__main__":
    main()
