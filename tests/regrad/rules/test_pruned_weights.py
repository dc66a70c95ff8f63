import copy
import pickle
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import regrad
from regrad import PrunedWeights
from regrad.rules.weight_ranking import GlobalRanking


def two_layers():
    model = nn.ModuleList([nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)])
    model[0].weight.data = torch.tensor([[1.0, -2], [3, 3]])
    model[1].weight.data = torch.tensor([[3.0, 6], [-7, 8]])
    return model


def weight_seen(layer):
    """With an identity for dL/dy, dL/dx is the weight that backward used."""
    x = torch.zeros(layer.out_features, layer.in_features, requires_grad=True)
    return torch.autograd.grad(layer(x), x, torch.eye(layer.out_features))[0]


@pytest.mark.parametrize(
    ("rule", "first", "second"),
    [
        (PrunedWeights(3 / 8), [[0, 0], [0, 3]], [[3, 6], [-7, 8]]),
        (PrunedWeights(5 / 8), [[0, 0], [0, 0]], [[0, 6], [-7, 8]]),
        (PrunedWeights(0.5, scope="layer"), [[0, 0], [3, 3]], [[0, 0], [-7, 8]]),
        (PrunedWeights(0), [[1, -2], [3, 3]], [[3, 6], [-7, 8]]),
        (PrunedWeights(1), [[0, 0], [0, 0]], [[0, 0], [0, 0]]),
        (PrunedWeights(1, p=0), [[1, -2], [3, 3]], [[3, 6], [-7, 8]]),
        (PrunedWeights(mask=torch.eye(2)), [[1, 0], [0, 3]], [[3, 0], [0, 8]]),
        (PrunedWeights(mask={"1": torch.eye(2).bool()}), [[1, -2], [3, 3]], [[3, 0], [0, 8]]),
    ],
)
def test_worked_example(rule, first, second):
    model = two_layers()
    with regrad.apply(model, rule):
        assert [weight_seen(layer).tolist() for layer in model] == [first, second]
    assert all(map(torch.equal, model.parameters(), two_layers().parameters()))


def test_rules_compare_by_their_settings():
    assert len({PrunedWeights(1), PrunedWeights(1.0), PrunedWeights(1, p=0.5)}) == 2
    assert PrunedWeights(mask=torch.ones(2)) != PrunedWeights(mask=torch.zeros(2))


def test_the_ranking_follows_the_weights_even_through_data():
    model = two_layers()
    with regrad.apply(model, PrunedWeights(0.5)):
        assert not weight_seen(model[0]).any()
        model[1].weight.data.mul_(0.01)
        assert weight_seen(model[0]).all()
        assert not weight_seen(model[1]).any()


def test_the_ranking_follows_the_weights_behind_a_frozen_layer():
    frozen, shared = two_layers()
    with regrad.apply(nn.Sequential(frozen, shared), PrunedWeights(0.5)):
        assert [weight_seen(layer).any() for layer in (frozen, shared, shared)] == [0, 1, 1]
        with torch.no_grad():
            shared.weight.mul_(0.01)
        assert weight_seen(frozen).all()


def test_a_weight_that_a_hook_computes_cannot_be_ranked_globally():
    with pytest.raises(regrad.Unsupported, match="scope='layer'"):
        regrad.apply(prune.identity(nn.Linear(2, 2), "weight"), PrunedWeights(0.5))


def test_both_passes_prunes_a_transformer_in_inference_too():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with regrad.apply(block, PrunedWeights(0.9, passes="both"), "linear*"):
        wanted = block(x)
        with torch.no_grad():
            torch.testing.assert_close(block(x), wanted)
    assert not block.linear1._forward_pre_hooks


def test_each_pass_drops_prunable_weights_anew_with_probability_p():
    layer = nn.Linear(100, 100)
    small = layer.weight.abs() <= layer.weight.abs().median()
    with regrad.apply(layer, PrunedWeights(0.5, p=0.3)):
        torch.manual_seed(1)
        first, second = weight_seen(layer) == 0, weight_seen(layer) == 0
        torch.manual_seed(1)
        assert torch.equal(weight_seen(layer) == 0, first)
    assert not first[~small].any()
    assert first[small].float().mean() == pytest.approx(0.3, abs=0.03)
    assert (first & second)[small].float().mean() == pytest.approx(0.09, abs=0.02)


def test_both_passes_prunes_the_output_also_without_gradients():
    model = two_layers()
    with regrad.apply(model, PrunedWeights(0.5, scope="layer", passes="both")), torch.no_grad():
        assert model[0](torch.ones(2)).tolist() == [0, 6]


def test_ranking_does_not_advance_spectral_norm():
    model = nn.Sequential(*(nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9)) for _ in "ab"))
    twin, x = copy.deepcopy(model), torch.randn(2, 9)
    with regrad.apply(model, PrunedWeights(0.5)):
        assert all(torch.equal(model(x), twin(x)) for _ in range(3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either ratio or mask"),
        ({"ratio": 70}, "fraction"),
        ({"ratio": 0.5, "p": -1}, "fraction"),
        ({"ratio": 0.5, "passes": "backwards"}, "Did you mean 'backward'"),
        ({"mask": torch.full((2, 2), 0.5)}, "only 0"),
        ({"mask": [[1, 0], [0, 1]]}, "must be a tensor"),
        ({"mask": torch.ones(2, 3)}, r"layer '0': the mask has shape \(2, 3\)"),
        ({"mask": {"2": torch.ones(2, 2)}}, "'2', which is not a chosen layer"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        regrad.apply(two_layers(), PrunedWeights(**settings))


def test_a_hook_that_comes_after_the_rule_is_refused_too():
    model = two_layers()
    with regrad.apply(model, PrunedWeights(0.5)):
        weight_seen(model[0])
        prune.l1_unstructured(model[1], "weight", 0.5)
        with pytest.raises(regrad.Unsupported, match="layer '1': a hook"):
            weight_seen(model[0])


def test_a_change_to_another_layer_is_seen_by_one_that_has_not_run_yet():
    first, second = two_layers()
    with regrad.apply(nn.Sequential(first, second), PrunedWeights(0.5)):
        assert not weight_seen(first).any()
        first.weight.detach().mul_(100)
        assert not weight_seen(second).any()


@pytest.mark.parametrize("shared", [False, True])
def test_a_pass_reads_each_layers_weight_a_few_times(shared, monkeypatch):
    def reads(count):
        between = [nn.Linear(2, 2)] * shared
        model = nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(2, 2), *between)))
        with regrad.apply(model, PrunedWeights(0.5)), monkeypatch.context() as patches:
            model(torch.ones(2))
            patches.setattr(torch, "equal", equal := Mock(wraps=torch.equal))
            patches.setattr(nn.Linear, "parameters", walk := Mock(return_value=[]))
            model(torch.ones(2))
        return equal.call_count + walk.call_count

    assert 0 < reads(40) < 5 * reads(10)


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_a_pass_looks_at_all_versions_once(entry, monkeypatch):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    looks = Mock(wraps=GlobalRanking._current_versions)
    monkeypatch.setattr(GlobalRanking, "_current_versions", lambda self: looks(self))
    with regrad.apply(model, PrunedWeights(0.5)):
        model(torch.ones(2))
        looks.reset_mock()
        getattr(model, entry)(torch.ones(2))
    assert looks.call_count == 1


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        model = two_layers()
        with regrad.apply(model, PrunedWeights(0.5, passes="both")):
            assert model[0](torch.ones(2)).tolist() == [0, 0]
            model[0].weight.mul_(100)
            assert model[0](torch.ones(2)).tolist() == [-100, 600]


def test_lazy_layers_are_ranked_once_they_have_weights():
    model, x = nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(4)), torch.ones(4)
    with regrad.apply(model, PrunedWeights(0.25)):
        with pytest.raises(regrad.Unsupported, match="layer '1' is lazy"):
            model(x)
        with torch.no_grad():
            model(x)
        assert sum(int((weight_seen(layer) == 0).sum()) for layer in model) == 8


@pytest.mark.parametrize(
    "rule",
    [PrunedWeights(0.5, scope="layer"), PrunedWeights(0.5), PrunedWeights(mask=torch.eye(2))],
)
def test_one_lazy_layer_is_pruned_from_its_first_call(rule):
    layer, x = nn.LazyLinear(2), torch.zeros(2, 2, requires_grad=True)
    with regrad.apply(layer, rule):
        layer(x).backward(torch.eye(2))
    assert int(x.grad.count_nonzero()) == 2


def test_a_refilled_mask_changes_neither_an_earlier_call_nor_a_snapshot():
    layer, mask, x = two_layers()[0], torch.eye(2), torch.zeros(2, 2, requires_grad=True)
    rule = PrunedWeights(mask=mask)
    snapshot = rule.bind({"": layer}).snapshot("")
    with regrad.apply(layer, rule):
        output = layer(x)
        mask.fill_(1)
        assert torch.autograd.grad(output, x, torch.eye(2))[0].tolist() == [[1, 0], [0, 3]]
        assert weight_seen(layer).all()
    assert torch.equal(snapshot("", layer.weight), torch.eye(2).bool())
    assert snapshot.snapshot("") is snapshot


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_the_masks_can_be_copied_with_their_layers(twin_of):
    model = two_layers()
    model.masks = PrunedWeights(0.5).bind(dict(model.named_children()))
    assert not model.masks("0", model[0].weight).any()
    twin = twin_of(model)
    twin[0].weight.data.mul_(100)
    assert twin.masks("0", twin[0].weight).all()
