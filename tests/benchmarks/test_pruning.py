"""One pruning step, with its tracing, its proof and the optimizer's state: `make microbench`."""

import torch
import torchvision

import regrad


def test_prune_resnet50(benchmark):
    def trained():
        model = torchvision.models.resnet50()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2, 3, 32, 32)).square().mean().backward()
        optimizer.step()
        return (model, optimizer), {}

    def prune(model, optimizer):
        regrad.prune_filters(model, torch.randn(1, 3, 224, 224), 0.5, optimizer=optimizer)
        return model

    benchmark.group = f"pruning, {torch.get_num_threads()} threads"
    model = benchmark.pedantic(prune, setup=trained, rounds=3)
    assert (model.fc.in_features, model.fc.out_features) == (1024, 1000)
