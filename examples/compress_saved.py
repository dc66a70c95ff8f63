"""Train with the saved activations in 4 bits, and count the bytes that backward is given."""

import torch
from torch import nn

import regrad


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)]


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of 8×8 pixels. The class is the position of a brighter row."""
    images, labels = torch.randn(count, 1, 8, 8), torch.randint(8, (count,))
    images[torch.arange(count), 0, labels] += 2
    return images, labels


def saved_bytes() -> int:
    """Saved-tensor hooks around the model see each tensor in the form in which it is stored."""
    sizes = {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(test_images)
    return sum(size for address, size in sizes.items() if address not in weights)


torch.manual_seed(0)
test_images, test_labels = stripes(128)
model = nn.Sequential(*block(1, 8), *block(8, 8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 8))
rule = regrad.CompressSaved(bits=4)

report = regrad.verify(model, rule, test_images)
print(report)
assert report.ok
assert report.cosine > 0.98

dense_bytes, dense_output = saved_bytes(), model(test_images)
with regrad.apply(model, rule):
    print(f"saved for backward: {saved_bytes():,} bytes, where dense saves {dense_bytes:,}")
    assert saved_bytes() < dense_bytes / 6
    assert torch.equal(model(test_images), dense_output)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(40):
        images, labels = stripes(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
print(f"accuracy: {accuracy:.1%}")
assert accuracy > 0.95
