"""Train, remove the weakest filters, retrain and repeat. Then load it into a fresh model."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import regrad


def build() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 8),
    )


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of 8×8 pixels. The class is the position of a brighter row."""
    images, labels = torch.randn(count, 1, 8, 8), torch.randint(8, (count,))
    images[torch.arange(count), 0, labels] += 2
    return images, labels


def train(steps: int) -> None:
    model.train()
    for _ in range(steps):
        images, labels = stripes(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def accuracy() -> float:
    return (model.eval()(test_images).argmax(1) == test_labels).float().mean().item()


torch.manual_seed(0)
test_images, test_labels = stripes(512)
model = build()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
train(40)
print(f"dense: {accuracy():.1%}")

for number in 1, 2, 3:
    plan = regrad.prune_filters(model, test_images[:1], ratio=0.4, optimizer=optimizer)
    pruned = accuracy()
    train(30)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"round {number}: {size} parameters, {pruned:.1%}, and {accuracy():.1%} after retraining")
print(plan)
assert (model[0].out_channels, model[3].out_channels) == (4, 7)
assert accuracy() > 0.95

with tempfile.TemporaryDirectory() as folder:
    plan.save(Path(folder, "plan.json"))  # the last plan holds all three rounds
    torch.save(model.state_dict(), Path(folder, "weights.pt"))

    fresh = build()
    regrad.load_plan(Path(folder, "plan.json")).apply(fresh)
    fresh.load_state_dict(torch.load(Path(folder, "weights.pt"), weights_only=True))

assert torch.equal(fresh.eval()(test_images), model(test_images))
