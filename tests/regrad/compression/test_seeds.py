import torch
from torch import nn

import regrad
from saving import assert_same, small_cnn, step

RULE = regrad.CompressSaved(bits=2)


def test_the_seed_repeats_the_rounding_and_each_pass_has_its_own():
    layer, x = nn.Linear(64, 4), torch.randn(4, 64)
    with regrad.apply(layer, RULE):

        def passes(seed):
            torch.manual_seed(seed)
            return [torch.autograd.grad(layer(x).sum(), layer.weight)[0] for _ in range(2)]

        first, second = passes(1)
        assert_same(passes(1), [first, second])
        assert not torch.equal(first, second)
        assert not torch.equal(first, passes(2)[0])


def test_the_mean_over_passes_nears_the_dense_gradient():
    layer, x = nn.Linear(64, 4), torch.randn(4, 64)
    with regrad.apply(layer, RULE):
        for _ in range(200):
            layer(x).sum().backward()
    assert (layer.weight.grad[0] / 200 - x.sum(0)).abs().max() < 0.5  # nearest would give 2.5


def test_dropout_and_every_later_random_number_are_those_of_a_dense_run():
    model, x = small_cnn(), torch.randn(4, 3, 12, 12)

    def run():
        first = step(model, x)[0]
        return (
            first,
            [(model(x).detach(), torch.randn(301)) for _ in range(5)],
            torch.initial_seed(),
        )

    dense = run()
    with regrad.apply(model, RULE, "*"):
        assert_same(run(), dense)
    with regrad.apply(model, RULE, [nn.Conv2d, nn.Linear]):
        assert_same(run(), dense)
