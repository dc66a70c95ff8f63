"""Small models for the pruning tests, and ways to see what pruning did to them."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """Layers by name, and a forward given as `fn(self, x)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, size=1, **settings):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **settings)


def _residual(m, x):
    x = F.relu(m.bn1(m.conv1(x)), inplace=True)
    out = m.conv3(F.relu(m.bn2(m.conv2(x))))
    out += x
    return m.fc(out.tanh().mean((2, 3)))


def residual():
    """conv1 and conv3 are added, so they lose the same filters."""
    model = Net(
        _residual,
        conv1=conv(3, 8, 3, bias=False),
        bn1=nn.BatchNorm2d(8),
        conv2=conv(8, 12, bias=False),
        bn2=nn.BatchNorm2d(12),
        conv3=conv(12, 8, 3),
        fc=nn.Linear(8, 5),
    )
    for norm in model.bn1, model.bn2:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.uniform_(norm.bias, 0.1, 0.5)
    return model


def images():
    return torch.randn(4, 3, 6, 6)


def step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def survivors(old, new):
    """Where `new`'s weights lay in `old`, found by their values alone."""
    mask = torch.isin(old.detach(), new.detach())
    assert torch.equal(old[mask], new.flatten())
    return mask


@contextmanager
def refused(error, message, model, optimizer=None):
    """The block must raise, and leave the model and the optimizer as they were."""

    def identities():
        groups = optimizer.param_groups if optimizer else []
        return (
            repr(model),
            [(name, id(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()],
            [(m.training, set(vars(m)), list(m._forward_pre_hooks)) for m in model.modules()],
            [id(parameter) for group in groups for parameter in group["params"]],
            set(map(id, optimizer.state)) if optimizer else None,
        )

    def values():
        return copy.deepcopy([model.state_dict(), optimizer and optimizer.state_dict()["state"]])

    before, held = (identities(), values()), list(model.parameters())
    with pytest.raises(error, match=message):
        yield
    assert identities() == before[0]
    torch.testing.assert_close(values(), before[1], rtol=0, atol=0, equal_nan=True)
    del held  # kept until now, so that no id was used again
