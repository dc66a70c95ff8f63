"""Removing filters that contribute nothing changes nothing, however the layers are wired."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import regrad
from pruning_cases import Net, conv, images, residual, step, survivors


def _concatenated(m, x):
    a = m.a(x).relu()
    return m.out(torch.cat([m.b(a), x, a], 1))


def _gated(m, x):
    a = m.a(x)
    return m.out(a * m.up(m.down(a.mean((2, 3), keepdim=True)).tanh()).sigmoid())


# Each model, and by layer the filters that are dead. The first layer is the one that is named.
CASES = {
    "residual": (residual, {"conv1": [1, 6], "bn1": [1, 6], "conv3": [1, 6]}),
    "inside a block": (residual, {"conv2": [0, 5, 11], "bn2": [0, 5, 11]}),
    "concatenated with the input": (
        lambda: Net(_concatenated, a=conv(3, 6), b=conv(6, 4), out=conv(13, 2)),
        {"a": [0, 4]},
    ),
    "concatenated twice": (
        lambda: Net(
            lambda m, x: m.out(torch.cat([a := m.a(x), a.tanh()], 1)), a=conv(3, 6), out=conv(12, 2)
        ),
        {"a": [1, 2]},
    ),
    "added to a concatenation": (
        lambda: Net(
            lambda m, x: m.out(torch.cat([m.a(x), m.b(x)], 1) + m.c(x)),
            a=conv(3, 3),
            b=conv(3, 5),
            c=conv(3, 8),
            out=conv(8, 2),
        ),
        {"c": [1, 6], "a": [1], "b": [3]},
    ),
    "into groups, each at its own place": (
        lambda: nn.Sequential(conv(3, 8), conv(8, 6, 3, groups=2), conv(6, 2)),
        {"0": [0, 7]},
    ),
    "out of groups": (
        lambda: nn.Sequential(conv(3, 8), conv(8, 6, 3, groups=2), conv(6, 2)),
        {"1": [2, 3]},
    ),
    "into groups of one filter": (
        lambda: nn.Sequential(conv(3, 6), conv(6, 2, groups=2), conv(2, 2)),
        {"0": [1, 3]},
    ),
    "depthwise": (
        lambda: nn.Sequential(conv(3, 6), conv(6, 6, 3, groups=6), conv(6, 2)),
        {"1": [2, 5], "0": [2, 5]},
    ),
    "transposed, in groups": (
        lambda: nn.Sequential(conv(3, 8), nn.ConvTranspose2d(8, 6, 2, 2, groups=2), conv(6, 2)),
        {"0": [3, 5]},
    ),
    "flattened": (
        lambda: nn.Sequential(conv(3, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(45, 2)),
        {"0": [1, 3]},
    ),
    "concatenated and flattened": (
        lambda: Net(
            lambda m, x: m.out(torch.cat([m.a(x), m.b(x)], 1).view(len(x), -1)),
            a=conv(3, 2),
            b=conv(3, 3),
            out=nn.Linear(180, 2),
        ),
        {"b": [1]},
    ),
    "flattened and concatenated": (
        lambda: Net(
            lambda m, x: m.out(torch.cat([m.a(x).flatten(1), m.b(x).flatten(1)], 1)),
            a=conv(3, 2),
            b=conv(3, 3),
            out=nn.Linear(180, 2),
        ),
        {"b": [1]},
    ),
    "squeeze and excitation": (
        lambda: Net(_gated, a=conv(3, 6), down=conv(6, 3), up=conv(3, 6), out=conv(6, 2)),
        {"a": [4], "up": [4]},
    ),
    "under a gate of one channel": (
        lambda: Net(
            lambda m, x: m.out(m.a(x) * m.gate(x).sigmoid()),
            a=conv(3, 6),
            gate=conv(3, 1),
            out=conv(6, 2),
        ),
        {"a": [0, 4]},
    ),
    "a layer called twice": (
        lambda: Net(
            lambda m, x: m.out(m.b(m.b(m.a(x)).tanh())), a=conv(3, 6), b=conv(6, 6), out=conv(6, 2)
        ),
        {"b": [2], "a": [2]},
    ),
    "linear on rows, then in place": (
        lambda: nn.Sequential(nn.Linear(6, 9), nn.LeakyReLU(inplace=True), nn.Linear(9, 2)),
        {"0": [0, 8]},
    ),
    "1-D, with a slope for each channel": (
        lambda: nn.Sequential(
            nn.Flatten(2), nn.Conv1d(3, 6, 3), nn.PReLU(6), nn.PReLU(), nn.Conv1d(6, 2, 1)
        ),
        {"1": [3]},
    ),
    "instance norm with statistics": (
        lambda: nn.Sequential(
            conv(3, 6, bias=False), nn.InstanceNorm2d(6, track_running_stats=True), conv(6, 2, 3)
        ),
        {"0": [3]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_removing_dead_filters_keeps_the_output_the_gradients_and_the_next_adam_step(case):
    build, dead = CASES[case]
    whole, x = build(), images()
    adam = torch.optim.Adam(whole.parameters(), 1e-2)
    for _ in range(3):
        step(whole, adam, images())
    with torch.no_grad():
        for name, indices in dead.items():
            for parameter in whole.get_submodule(name).parameters():
                parameter[indices] = 0
        for name, buffer in whole.named_buffers():
            if name.endswith("running_mean"):
                buffer.zero_()
    pruned, pruned_adam = copy.deepcopy((whole, adam))

    regrad.prune_filters(pruned, x, filters=dict([next(iter(dead.items()))]), optimizer=pruned_adam)

    for name, indices in dead.items():
        sizes = (len(model.get_submodule(name).weight) for model in (whole, pruned))
        assert next(sizes) - next(sizes) == len(indices)
    pairs = list(zip(whole.parameters(), pruned.parameters(), strict=True))
    masks = [survivors(old, new) for old, new in pairs]
    for training in False, True:
        outputs = pruned.train(training)(x), whole.train(training)(x)
        torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)
    step(whole, adam, x)
    step(pruned, pruned_adam, x)
    for (old, new), mask in zip(pairs, masks, strict=True):
        torch.testing.assert_close(new.grad.flatten(), old.grad[mask], rtol=0, atol=1e-5)
        torch.testing.assert_close(new.flatten(), old[mask], rtol=0, atol=1e-5)


def test_a_transposed_convolution_loses_its_own_filters():
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 2), conv(4, 2))
    with torch.no_grad():
        model[0].weight[:, 2] = model[0].bias[2] = 0
    wanted = model(x := images())
    regrad.prune_filters(model, x, 0.25)
    assert model[0].weight.shape == (3, 3, 2, 2)
    torch.testing.assert_close(model(x), wanted)


def test_branches_of_either_mode_are_pruned_along():
    def forward(m, x):
        x = F.dropout(m.a(x), 0.5, m.training)
        return (m.out(x), m.aux(x)) if m.training else m.out(x) + m.refine(x)

    model = Net(forward, a=conv(3, 8), out=conv(8, 2), aux=conv(8, 5), refine=conv(8, 2))
    regrad.prune_filters(model, images(), 0.5)
    assert [layer.in_channels for layer in (model.out, model.aux, model.refine)] == [4, 4, 4]
    assert [output.shape[1] for output in model(images())] == [2, 5]


def test_filters_tied_to_the_input_or_any_output_stay():
    def forward(m, x):
        features = m.c(x + m.b(m.a(x)))
        return {"features": features, "logits": m.d(features).log_softmax(1)}

    model = Net(forward, a=conv(3, 8), b=conv(8, 3), c=conv(3, 6), d=conv(6, 4))
    regrad.prune_filters(model, images(), 0.5)
    assert [layer.out_channels for layer in model.children()] == [4, 3, 6, 4]


@pytest.mark.parametrize("example", [lambda a, b: (a, b), lambda a, b: {"right": b, "left": a}])
def test_a_model_may_take_several_inputs(example):
    class Pair(nn.Sequential):
        def forward(self, left, right):
            return self[2](self[0](left) * self[1](right))

    model = Pair(nn.Linear(3, 8), nn.Linear(5, 8), nn.Linear(8, 2))
    regrad.prune_filters(model, example(torch.randn(2, 3), torch.randn(2, 5)), 0.5)
    assert [layer.weight.shape for layer in model] == [(4, 3), (4, 5), (2, 4)]
    model, x = Pair(nn.Linear(3, 8), nn.Linear(3, 8), nn.Linear(8, 2)), torch.randn(2, 3)
    regrad.prune_filters(model, example(x, x), 0.5)
    assert [layer.weight.shape for layer in model] == [(4, 3), (4, 3), (2, 4)]


def test_a_transformer_loses_hidden_units_of_its_feed_forward_layers():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        model.linear1.weight[::2] = model.linear1.bias[::2] = 0
    wanted = model(x)
    regrad.prune_filters(model, x, 0.5)
    assert model.linear2.in_features == 8
    torch.testing.assert_close(model(x), wanted)


def test_a_model_may_draw_noise_by_width_and_return_a_dataclass():
    @dataclass
    class Sampled:
        images: torch.Tensor

    def forward(m, x):
        mean = m.mean(x)
        return Sampled(m.decode(mean + torch.randn_like(mean) * m.spread(x).exp()))

    model = Net(forward, mean=conv(3, 8), spread=conv(3, 8), decode=conv(8, 3))
    regrad.prune_filters(model, images(), 0.5)
    assert [layer.out_channels for layer in model.children()] == [4, 4, 3]


def test_gpt2_loses_hidden_units_of_its_conv1d_layers():
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=10, use_cache=False)
    model, tokens = GPT2Model(config).eval(), torch.randint(10, (2, 5))
    mlp = model.h[0].mlp
    with torch.no_grad():
        mlp.c_fc.weight[:, ::2] = 0
    wanted = model(tokens).last_hidden_state
    regrad.prune_filters(model, tokens, 0.5, layers="*.c_fc")
    assert (mlp.c_fc.nf, mlp.c_proj.weight.shape) == (16, (16, 8))
    torch.testing.assert_close(model(tokens).last_hidden_state, wanted)
