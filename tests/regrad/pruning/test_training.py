"""Training goes on after pruning: optimizers, schedulers, hooks, rules and the model's state."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import regrad
from pruning_cases import conv, images, refused, residual, step, survivors
from regrad import Unsupported

OPTIMIZERS = {
    optim.SGD: {"momentum": 0.9},
    optim.Adam: {"amsgrad": True, "fused": True},
    optim.AdamW: {"foreach": True},
    optim.RMSprop: {"momentum": 0.9, "centered": True},
} | {
    kind: {}
    for kind in (
        optim.Adagrad,
        optim.Adadelta,
        optim.Adamax,
        optim.NAdam,
        optim.RAdam,
        optim.ASGD,
        optim.Rprop,
    )
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_takes_the_step_that_it_would_have_taken(kind):
    whole = residual().to(memory_format=torch.channels_last)
    whole_optimizer = kind(whole.parameters(), lr=0.01, **OPTIMIZERS[kind])
    for _ in range(2):
        step(whole, whole_optimizer, images())
    model, optimizer = copy.deepcopy((whole, whole_optimizer))
    pairs = zip(whole.parameters(), model.parameters(), strict=True)
    for old, new in pairs:
        new.grad = old.grad.clone()

    regrad.prune_filters(model, images(), 0.5, optimizer=optimizer)

    pairs = list(zip(whole.parameters(), model.parameters(), strict=True))
    masks = [survivors(old, new) for old, new in pairs]
    whole_optimizer.step()
    optimizer.step()
    for (old, new), mask in zip(pairs, masks, strict=True):
        torch.testing.assert_close(new.flatten(), old[mask], rtol=0, atol=1e-6)
    assert set(optimizer.state) == set(model.parameters())


def test_groups_schedulers_and_several_optimizers_go_on_while_an_old_loss_is_alive():
    model = residual()
    first, *rest, last = model.parameters()
    sgd, adam = (
        optim.SGD([{"params": [first], "lr": 0.4}, {"params": [last]}], 0.2),
        optim.Adam(rest),
    )
    schedule = optim.lr_scheduler.ExponentialLR(sgd, 0.5)
    old_loss = step(model, sgd, images())
    schedule.step()
    regrad.prune_filters(model, images(), 0.5, optimizer=[sgd, adam])
    before = copy.deepcopy(list(model.parameters()))
    step(model, sgd, images())
    adam.step()
    schedule.step()
    del old_loss  # its graph held the old parameters through the pruning and the step
    assert [group["lr"] for group in sgd.param_groups] == [0.1, 0.05]
    assert not any(map(torch.equal, before, model.parameters()))


def test_an_optimizer_whose_state_is_not_by_weight_is_refused():
    model = residual()
    with refused(Unsupported, "LBFGS cannot be sliced", model):
        regrad.prune_filters(model, images(), 0.5, optimizer=optim.LBFGS(model.parameters()))
    adam = optim.Adam(model.parameters())
    step(model, adam, images())
    adam.state[model.fc.weight]["row_norms"] = torch.ones(5)
    with refused(Unsupported, "'row_norms' for layer 'fc'", model, adam):
        regrad.prune_filters(model, images(), 0.5, optimizer=adam)


def test_an_optimizer_that_was_not_passed_raises_at_its_next_step():
    model = residual()
    forgotten, unaffected = optim.SGD(model.parameters()), optim.SGD([model.fc.bias])
    gc.freeze()
    try:
        regrad.prune_filters(model, images(), 0.5)
    finally:
        gc.unfreeze()
    with pytest.raises(Unsupported, match="Pass it as optimizer="):
        step(model, forgotten, images())
    with pytest.raises(Unsupported, match="Pass it as optimizer="):
        optim.Adam(forgotten.param_groups[0]["params"]).step()
    unaffected.step()
    forgotten.param_groups[0]["params"] = list(model.parameters())
    forgotten.step()


def test_a_compiled_step_that_has_run_before_raises_too():
    model = nn.Sequential(conv(3, 8), conv(8, 2))
    compiled = torch.compile(optim.SGD(model.parameters()).step, backend="eager")
    regrad.prune_filters(residual(), images(), 0.5)
    compiled()
    regrad.prune_filters(model, images(), 0.5)
    with pytest.raises(Unsupported, match="Pass it as optimizer="):
        compiled()


@pytest.mark.parametrize("rounds", [1, 2])
def test_pruning_between_forward_and_backward_is_pruning_after_backward(rounds):
    model = nn.Sequential(conv(3, 8), conv(8, 8, groups=8), nn.BatchNorm2d(8), conv(8, 2))
    twin, x, fired = copy.deepcopy(model), images(), []
    for each in model, twin:
        each(x).sum().backward()
    model[0].weight.register_hook(lambda grad: fired.append(grad.shape))
    model[0].weight.register_post_accumulate_grad_hook(lambda p: fired.append(p.shape))
    loss = model(x).square().sum()
    twin(x).square().sum().backward()
    for _ in range(rounds):
        regrad.prune_filters(model, x, 0.7).apply(twin)
    loss.backward()
    found, wanted = ([p.grad for p in each.parameters()] for each in (model, twin))
    torch.testing.assert_close(found, wanted)
    assert fired == [model[0].weight.shape] * 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_modes_statistics_frozen_weights_dtype_layout_and_random_state_stay(dtype, context):
    model, x = residual().to(dtype, memory_format=torch.channels_last), images().to(dtype)
    model(x)
    model.bn2.eval()
    model.conv1.requires_grad_(False)
    model.conv2.weight.no_decay = True
    old, random_state = copy.deepcopy(model), torch.get_rng_state()

    with context():
        regrad.prune_filters(model, x, filters={"conv1": [0, 1], "conv2": [11]})

    assert torch.equal(torch.get_rng_state(), random_state)
    assert [m.training for m in model.modules()] == [m.training for m in old.modules()]
    assert torch.equal(model.bn1.running_var, old.bn1.running_var[2:])
    assert torch.equal(model.bn2.running_mean, old.bn2.running_mean[:11])
    assert model.bn1.num_batches_tracked == 1
    assert model.conv2.weight.no_decay
    assert model.conv2.weight.stride() == (6, 1, 6, 6)
    assert model.conv3.weight.is_contiguous(memory_format=torch.channels_last)
    model(x).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == ["conv1.weight"]
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_hooks_do_not_fire_while_pruning_and_stay_until_their_handles_remove_them():
    model, fired = residual(), []
    layer = model.conv3
    registers = [
        layer.register_forward_pre_hook,
        layer.register_forward_hook,
        model.bn2.register_full_backward_hook,
        layer.weight.register_hook,
        layer.weight.register_post_accumulate_grad_hook,
    ]
    handles = [add(lambda *_, n=n: fired.append(n)) for n, add in enumerate(registers)]
    regrad.prune_filters(model, images(), 0.5)
    assert not fired
    model(images()).sum().backward()
    assert sorted(fired) == [0, 1, 2, 3, 4]
    for handle in handles:
        handle.remove()
    model(images()).sum().backward()
    assert len(fired) == 5


@pytest.mark.parametrize("rule", [regrad.TopK(keep=0.1), regrad.PrunedWeights(0.5)])
def test_an_attached_rule_goes_on_as_if_attached_afterwards(rule):
    def gradient(model):
        model.zero_grad()
        model(x).square().sum().backward()
        return model.conv1.weight.grad

    model, x = residual(), images()
    plain = copy.deepcopy(model)
    handle = regrad.apply(model, rule, method="function")
    gradient(model)
    regrad.prune_filters(model, x, 0.5).apply(plain)
    dense = gradient(plain)
    regrad.apply(plain, rule, method="function")
    torch.testing.assert_close(gradient(model), gradient(plain))
    assert not torch.allclose(gradient(model), dense)
    handle.remove()
    torch.testing.assert_close(gradient(model), dense)


def test_a_fixed_mask_that_no_longer_fits_raises():
    model = residual()
    regrad.apply(model, regrad.PrunedWeights(mask=torch.ones(12, 8, 1, 1)), "conv2")
    regrad.prune_filters(model, images(), 0.5)
    with pytest.raises(ValueError, match="'conv2': the mask has shape"):
        model(images())


def test_a_compiled_model_follows_its_new_shapes():
    model, x = nn.Sequential(conv(3, 8), conv(8, 2)), images()
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    regrad.prune_filters(compiled, x, 0.5)
    compiled(x).sum().backward()
    assert model[0].weight.grad.shape == (4, 3, 1, 1)
    torch.testing.assert_close(compiled(x), model(x))


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_distributed_data_parallel_raises_until_the_model_is_wrapped_again(process_group):
    model = residual()
    wrapper, optimizer = DistributedDataParallel(model), optim.Adam(model.parameters())
    step(wrapper, optimizer, images())
    with refused(Unsupported, r"Prune the wrapper's `\.module`", model, optimizer):
        regrad.prune_filters(wrapper, images(), 0.5, optimizer=optimizer)
    with refused(Unsupported, "each rank would draw its own", model, optimizer):
        regrad.prune_filters(model, images(), 0.5, criterion="random", optimizer=optimizer)

    with refused(Unsupported, "each rank would time", model, optimizer):
        regrad.prune_filters(model, images(), speedup=2, optimizer=optimizer)

    loss = wrapper(images()).sum()
    regrad.prune_filters(model, images(), 0.5, optimizer=optimizer)
    with pytest.raises(Unsupported, match="Prune after backward"):
        loss.backward()
    with pytest.raises(Unsupported, match="would not reduce"):
        wrapper(images())
    del wrapper, loss

    def sevens(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer().fill_(7))
        return future

    again = DistributedDataParallel(model)
    again.register_comm_hook(None, sevens)
    step(again, optimizer, images())
    assert all((parameter.grad == 7).all() for parameter in model.parameters())
    gc.unfreeze()  # the hook stays while any earlier test's old parameters live
    gc.collect()
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_from_before_the_pruning_raises_and_a_later_one_does_not(reentrant):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    x = torch.randn(3, 4, requires_grad=True)
    loss = checkpoint(model, x, use_reentrant=reentrant).sum()
    regrad.prune_filters(model, x, 0.5)
    with pytest.raises(RuntimeError, match=r"Prune after backward|different metadata"):
        loss.backward()
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    (wanted,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    torch.testing.assert_close(model[0].weight.grad, wanted)
