from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import regrad
from regrad.core.copies import same_randomness


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_the_generator_of_any_accelerator_is_restored(monkeypatch, kind):
    generator = torch.Generator()
    backend = SimpleNamespace(
        device_count=lambda: 1,
        get_rng_state=lambda _: generator.get_state(),
        set_rng_state=lambda state, _: generator.set_state(state),
    )
    monkeypatch.setattr(torch, kind, backend)
    monkeypatch.setattr(torch, "get_device_module", lambda name: getattr(torch, name))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    with same_randomness():
        first = torch.rand(3, generator=generator)
    assert torch.equal(torch.rand(3, generator=generator), first)


@pytest.mark.parametrize("part", ["", "0"])
def test_verify_refuses_a_sharded_model(tmp_path, part):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 4))
        fully_shard(model.get_submodule(part), mesh=distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(regrad.Unsupported, match="before fully_shard"):
            regrad.verify(model, regrad.TopK(k=1), torch.randn(2, 4))
    finally:
        distributed.destroy_process_group()
