"""Attention, whose projections are weights that it reads itself."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import regrad
from borrowing_cases import RULES, coarse
from regrad import Mask, StraightThrough, TopK
from regrad.testing import oracle


def attend(query, key, value, heads):
    split = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(*split).permute(2, 0, 1, 3).flatten(2)


def top_2(output):
    output.register_hook(lambda grad: oracle.top_k(nn.Linear(1, 1), grad, k=2))
    return output


@pytest.mark.parametrize("kind", ["self", "cross", "other width"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_top_k_on_attention_equals_attention_by_hand(kind, need_weights):
    width = 6 if kind == "other width" else 8
    attention = nn.MultiheadAttention(8, 2, kdim=width, vdim=width)
    twin, x = copy.deepcopy(attention), torch.randn(3, 2, 8)
    memory = x if kind == "self" else torch.randn(4, 2, width)
    with regrad.apply(attention, TopK(k=2)):
        attention(x, memory, memory, need_weights=need_weights)[0].sin().sum().backward()

    weight, bias = twin.in_proj_weight, twin.in_proj_bias
    if kind == "self":
        parts = top_2(F.linear(x, weight, bias)).chunk(3, -1)
    elif kind == "cross":
        pair = top_2(F.linear(memory, weight[8:], bias[8:])).chunk(2, -1)
        parts = top_2(F.linear(x, weight[:8], bias[:8])), *pair
    else:
        weights = twin.q_proj_weight, twin.k_proj_weight, twin.v_proj_weight
        parts = map(top_2, map(F.linear, (x, memory, memory), weights, bias.chunk(3)))
    top_2(twin.out_proj(attend(*parts, heads=2))).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (attention, twin)))


@pytest.mark.parametrize("rule", RULES)
def test_verify_on_a_decoder_layer(rule):
    model = nn.TransformerDecoderLayer(8, 2, 8, 0.0)
    report = regrad.verify(model, RULES[rule], (torch.randn(3, 2, 8), torch.randn(4, 2, 8)))
    assert report.ok and len(report.layers) == 6 and not report.bypassed, report


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layers", [None, nn.MultiheadAttention, "layers.1.*"])
def test_a_frozen_encoder_in_eval_mode_is_rounded(mode, layers):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    twin = copy.deepcopy(model.eval().requires_grad_(False))
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    wanted = {None: "", nn.MultiheadAttention: "self_attn", "layers.1.*": "layers.1."}[layers]
    for name, parameter in twin.named_parameters():
        if parameter.dim() == 2 and wanted in name:
            parameter.copy_(coarse(parameter))
    with regrad.apply(model, StraightThrough(coarse), layers), mode():
        found, true = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, twin))
    torch.testing.assert_close(found, true)


def test_a_masked_in_projection_is_held():
    attention, x, mask = nn.MultiheadAttention(4, 1), torch.randn(3, 4), torch.rand(12, 4) < 0.5
    before, optimizer = attention.in_proj_weight.clone(), torch.optim.AdamW(attention.parameters())
    with regrad.apply(attention, Mask(mask, "weight_grad"), "in_proj"):
        attention(x, x, x)[0].sin().sum().backward()
        optimizer.step()
    assert torch.equal(attention.in_proj_weight != before, mask)


@pytest.mark.parametrize("version", ["ShiftedWindowAttention", "ShiftedWindowAttentionV2"])
@pytest.mark.parametrize("rule", ["topk", "sample", "pruned", "round weight", "mask dw"])
def test_swin(version, rule):
    from torchvision.models import swin_transformer

    block = getattr(swin_transformer, version)(8, [2, 2], [1, 1], 2)
    report = regrad.verify(block, RULES[rule], torch.randn(1, 4, 4, 8), ["qkv", "proj"])
    assert report.ok and len(report.layers) == 2, report


def test_attention_under_torchs_pruning_is_refused_and_under_a_cached_parametrisation_is_not():
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    with regrad.apply(attention, RULES["round weight"]):
        wanted = attention(x, x, x)
        parametrize.register_parametrization(attention.out_proj, "weight", nn.Identity())
        with parametrize.cached():
            torch.testing.assert_close(attention(x, x, x), wanted)
        prune.identity(attention, "in_proj_weight")
        with pytest.raises(regrad.Unsupported, match="a hook sets its weight"):
            attention(x, x, x)
