"""Shared by the tests of CompressSaved."""

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks


class Code(nn.Module):
    """`fn(x, *layers)` as a model."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x):
        return self.fn(x, *self.layers)


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(72, 5),
    )


def step(model, x, seed=1, run=None):
    """The output, then dL/dx and the parameters' gradients under a fixed linear loss."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_(x.is_floating_point())
    model.zero_grad()
    output = (run or model)(x.clone())
    output.backward(torch.arange(output.numel()).cos().view_as(output).to(output))
    return [output.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def saved_bytes(model, x):
    """Of every storage that reaches the hooks around the model, but for its parameters."""
    tensors = []
    with saved_tensors_hooks(lambda tensor: tensors.append(tensor.detach()), lambda _: None):
        model(x.detach().requires_grad_(x.is_floating_point()).clone())
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    return sum(size for address, size in sizes.items() if address not in own)


def cosine(found, wanted):
    found, wanted = (torch.cat([g.flatten() for g in step[1:]]) for step in (found, wanted))
    return float(torch.cosine_similarity(found, wanted, 0))


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
