"""One of two ranks for test_sharding.py: `python fsdp_rank.py RANK FOLDER`."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regrad
from regrad import Mask, PrunedWeights


def models(apart=(0,)):
    """One model twice: whole, and with some layers sharded apart from the rest."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    sharded, mesh = copy.deepcopy(whole), init_device_mesh("cpu", (2,))
    for index in apart:
        fully_shard(sharded[index], mesh=mesh)
    return whole, fully_shard(sharded, mesh=mesh)


def train(model, rule, hold):
    torch.manual_seed(1)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 0.1)
    with regrad.apply(model, rule) as handle:
        if hold:
            handle.hold(optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().sum().backward()
            model(torch.randn(6, 4))  # leaves the gathered parameters in the outermost module
            optimizer.step()
            getattr(model, "reshard", lambda: None)()
    return parameters


def check(rule, hold=False):
    whole, sharded = models()
    found = [parameter.full_tensor() for parameter in train(sharded, rule, hold)]
    torch.testing.assert_close(found, train(whole, rule, hold))


if __name__ == "__main__":
    meeting, patience = (Path(sys.argv[2]) / "store").as_uri(), timedelta(minutes=5)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=int(sys.argv[1]))
    torch.manual_seed(0)
    check(Mask({"0": torch.rand(5, 4) > 0.5, "2": torch.rand(5) > 0.5}, "weight_grad"))
    check(Mask({"0": torch.arange(5) % 2 == 0}), hold=True)
    check(Mask(lambda ctx: ctx.weight > 0, "weight_grad"))
    check(PrunedWeights(0.5, scope="layer"))
    check(PrunedWeights(mask={"2": torch.rand(3, 5) > 0.5}))
    check(PrunedWeights(0.5))  # all weights are gathered when the first layer runs
    with pytest.raises(regrad.Unsupported, match="sharded"):
        train(models(apart=(0, 2))[1], PrunedWeights(0.5), hold=False)
    distributed.barrier()
    distributed.destroy_process_group()
