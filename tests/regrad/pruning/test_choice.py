"""Criteria, scopes and rounding."""

import pytest
import torch
from torch import nn

import regrad
from pruning_cases import conv, images, refused, residual


def removed(model, name, *args, **settings):
    x = images().to(next(model.parameters()).dtype)
    return list(regrad.prune_filters(model, x, *args, **settings).rounds[-1][name].removed_outputs)


def smallest(scores, count):
    return sorted(scores.topk(count, largest=False).indices.tolist())


def widths(model):
    return [layer.out_channels for layer in model]


@pytest.mark.parametrize(("criterion", "gone"), [("l1", [0]), ("l2", [1])])
def test_the_two_norms_disagree_on_a_worked_example(criterion, gone):
    model = nn.Sequential(conv(3, 2), conv(2, 2))
    model[0].weight.data = torch.tensor([[-2.5, 0, 0], [1, -1, 1]]).view(2, 3, 1, 1)
    assert removed(model, "0", 0.5, criterion=criterion) == gone


def test_filters_that_are_added_are_ranked_together():
    model = residual()
    norms = sum(layer.weight.abs().sum((1, 2, 3)) for layer in (model.conv1, model.conv3))
    assert removed(model, "conv3", 0.5) == smallest(norms, 4)


def test_batch_norm_ranks_by_the_size_of_its_scale():
    model = residual()
    model.bn2.weight.data = torch.tensor([-9.0, 3, 0.1, 4, 5, -0.2, 6, 7, 8, 0.3, 2, 1])
    assert removed(model, "conv2", 0.25, criterion="bn_scale") == [2, 5, 9]


def test_taylor_ranks_by_the_slope_of_the_loss_as_a_channel_fades():
    model, x = residual().double(), images().double()

    def loss(gate):
        with model.conv3.register_forward_pre_hook(lambda _, args: args[0] * gate[:, None, None]):
            return model(x).square().mean()

    slopes = torch.stack(
        [loss(1 + 1e-6 * one) - loss(1 - 1e-6 * one) for one in torch.eye(12).double()]
    )
    model(x).square().mean().backward()
    assert removed(model, "conv2", 0.5, criterion="taylor") == smallest(slopes.abs(), 6)


def test_taylor_reads_a_grouped_convolution_by_its_input_channels():
    model = nn.Sequential(conv(3, 12), conv(12, 4, 3, groups=2))
    hidden = model[0](images())
    hidden.retain_grad()
    model[1](hidden).square().mean().backward()
    first, second = (hidden * hidden.grad).sum((0, 2, 3)).abs().chunk(2)
    wanted = smallest(first, 3) + [6 + index for index in smallest(second, 3)]
    assert removed(model, "0", 0.5, criterion="taylor") == wanted


@pytest.mark.parametrize(
    ("criterion", "message"), [("taylor", "after backward"), ("bn_scale", "'0' has no batch norm")]
)
def test_a_criterion_says_what_it_lacks(criterion, message):
    model = nn.Sequential(conv(3, 4), conv(4, 2))
    with refused(ValueError, message, model):
        regrad.prune_filters(model, images(), 0.5, criterion=criterion)


def test_random_filters_follow_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return removed(nn.Sequential(conv(3, 32), conv(32, 2)), "0", 0.5, criterion="random")

    assert draw(1) == draw(1) != draw(2)


def test_a_function_scores_the_filters_and_ties_go_to_the_lower_index():
    def odd_ones_stay(name, layer):
        return torch.arange(layer.out_channels) % 2

    assert removed(residual(), "conv2", 0.25, criterion=odd_ones_stay) == [0, 2, 4]


def test_global_ranking_compares_layers_by_their_size_per_weight():
    model = nn.Sequential(conv(3, 10), conv(10, 10, 3), conv(10, 2))
    nn.init.constant_(model[0].weight, 1.0)
    nn.init.constant_(model[1].weight, 0.5)  # its L1 norms are 15 times the first layer's
    model[0].weight.data[[2, 7]] = 0.1
    assert removed(model, "0", 0.4, scope="global") == [2, 7]
    assert widths(model) == [8, 4, 2]


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_a_ratio_never_empties_a_layer_or_a_group(scope):
    model = nn.Sequential(conv(3, 12), conv(12, 12, groups=3), conv(12, 5), conv(5, 2))
    regrad.prune_filters(model, images(), 0.99, scope=scope)
    assert widths(model) == [3, 3, 1, 2]


def test_groups_of_two_sizes_both_stay_even():
    model = nn.Sequential(conv(3, 24, groups=3), conv(24, 2, groups=2))
    regrad.prune_filters(model, images(), 0.4)
    assert model[0].out_channels == 12
    assert model(images()).shape[1] == 2


@pytest.mark.parametrize(
    ("ratio", "wanted"), [(0.3, [32, 16, 6, 2]), (0.9, [8, 8, 6, 2]), (0, [48, 20, 6, 2])]
)
def test_widths_go_to_the_nearest_multiple(ratio, wanted):
    model = nn.Sequential(conv(3, 48), conv(48, 20), conv(20, 6), conv(6, 2))
    regrad.prune_filters(model, images(), ratio, round_to=8)
    assert widths(model) == wanted


def test_indices_may_be_a_tensor_and_repeat():
    assert removed(residual(), "conv3", filters={"conv1": torch.tensor([5, 1, 5])}) == [1, 5]
