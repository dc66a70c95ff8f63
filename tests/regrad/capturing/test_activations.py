"""`activations=True`: each call's tensors, and its gradients behind frozen layers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import regrad

SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
RUNS = {
    "plain": lambda model, x: model(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("run", RUNS)
def test_grad_cam_on_a_frozen_backbone(run, late):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    twin, x = copy.deepcopy(model), torch.randn(1, 2, 2, 2)
    model[0].requires_grad_(False)
    with regrad.capture(model, "0", activations=True) as c:
        score = RUNS[run](model, x)[0, 1]
        if not late:
            score.backward()
    if late:
        score.backward()
    (record,) = c["0"]
    assert not x.requires_grad
    assert model[0].weight.grad is None

    features = twin[0](x.requires_grad_())
    wanted = torch.autograd.grad(twin[1:](features)[0, 1], [features, x, twin[3].weight])
    assert_close((record.grad_output, record.grad_input, model[3].weight.grad), wanted)
    assert_close((record.input, record.output), (x, features))


def test_in_place_ops_change_no_activation():
    model, x = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), torch.tensor([-1.0, 2.0])
    with regrad.capture(model, ["0", "1"], activations=True) as c:
        (3 * model(x)).sum().backward()
    (first,), (relu,) = c.values()
    assert first.output.tolist() == relu.input.tolist() == [-1, 2]
    assert (relu.output.tolist(), relu.grad_output.tolist()) == ([0, 2], [3, 3])
    assert first.grad_output.tolist() == relu.grad_input.tolist() == [0, 3]
    assert x.tolist() == [0, 2]  # as without a capture


def test_a_frozen_embedding_gets_a_gradient_and_the_file_keeps_its_activations(tmp_path):
    layer, tokens = nn.Embedding(4, 2).requires_grad_(False), torch.tensor([3, 1])
    with regrad.capture(layer, "", activations=True) as c:
        layer(tokens).square().sum().backward()
    c.save(tmp_path / "c")
    for (record,) in c[""], regrad.load_capture(tmp_path / "c")[""]:
        assert_close((record.input, record.output), (tokens, layer.weight[tokens]))
        assert_close(record.grad_output, 2 * layer.weight[tokens])
        assert record.grad_input is None


def test_self_attention_keeps_one_tensor_for_its_three_arguments():
    layer, x = nn.MultiheadAttention(4, 2).requires_grad_(False), torch.randn(3, 4)
    with regrad.capture(layer, "", activations=True) as c:
        layer(x, x, value=x)[0].sin().sum().backward()
    layer(x.requires_grad_(), x, x)[0].sin().sum().backward()
    assert list(c[""][0].inputs) == ["query", "key", "value"]
    assert_close(c[""][0].grad_input, x.grad)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_forward_pass_alone_gives_activations_if_they_are_asked_for(context):
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with regrad.capture(layer, activations=True) as c, regrad.capture(layer) as plain, context():
        y = layer(x)
    assert_close((c[""][0].input, c[""][0].output), (x, y))
    assert plain[""][0].output is plain[""][0].input is c[""][0].grad_output is None
