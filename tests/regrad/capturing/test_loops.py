"""In real training loops a capture is right or refused."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import regrad


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 4))
    return model, torch.randn(2, 3, 4, requires_grad=True)


def captured(model, x, run, passes=1):
    model.zero_grad()
    torch.manual_seed(1)
    with regrad.capture(model) as c:
        loss = run(x).float().sin().sum()
        for _ in range(passes):
            loss.backward(retain_graph=True)
    return {name: [vars(record) for record in c[name]] for name in c}, c.params


@pytest.mark.filterwarnings("ignore:None of the inputs")  # of nested reentrant checkpoints
@pytest.mark.parametrize("inner", [True, False])
@pytest.mark.parametrize("outer", [True, False, None])
@pytest.mark.parametrize("passes", [1, 2])
def test_checkpointing_keeps_the_records_and_their_order(inner, outer, passes):
    model, x = network()

    def run(x, inner=lambda f, x: f(x), outer=lambda f, x: f(x)):
        def part(x):
            return model(inner(model, inner(lambda x: model(model(x)), model(x))))

        return outer(part, model(outer(part, x)))

    wraps = {"inner": partial(checkpoint, use_reentrant=inner)}
    if outer is not None:
        wraps["outer"] = partial(checkpoint, use_reentrant=outer)
    found = captured(model, x, partial(run, **wraps), passes)
    assert len(found[0]["0"]) == 11
    assert_close(found, captured(model, x, run, passes), atol=1e-12, rtol=1e-4)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("reentrant", [True, False, None])
def test_a_backward_pass_after_the_block_fills_the_capture(reentrant, activations):
    model, x = network()
    with regrad.capture(model, activations=activations) as wanted:
        torch.manual_seed(1)
        model(x).sin().sum().backward()
    model.zero_grad()
    with regrad.capture(model, activations=activations) as c:
        torch.manual_seed(1)
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    y.sin().sum().backward()
    model(x).sum().backward()
    for name in wanted:
        assert_close([vars(r) for r in c[name]], [vars(r) for r in wanted[name]])
    assert_close(c.params, wanted.params)
    assert not model[0]._forward_hooks


def test_autocast_records_each_gradient_in_its_tensors_dtype():
    layer, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4, requires_grad=True)
    with regrad.capture(layer) as c:
        with torch.autocast("cpu", torch.bfloat16):  # casts x once, for both calls
            loss = layer(x).sum() + 2 * layer(x).sum()
        loss.backward()
    for factor, record in enumerate(c[""], 1):
        grad = torch.full((3, 4), factor, dtype=torch.bfloat16)
        assert_close(record.grad_output, grad)
        assert_close(record.grad_input, (grad @ layer.weight.bfloat16()).float())
    assert c.params["weight"].dtype == torch.float32


@pytest.mark.parametrize("overflow", [False, True])
def test_a_grad_scaler_unscales_and_checks_what_was_assigned(overflow):
    layer, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=8.0)
    before = layer.bias.item()
    with regrad.capture(layer) as c:
        scaler.scale(layer(torch.tensor([torch.inf if overflow else 1.0])).sum()).backward()
    assert c[""][0].grad_output.item() == 8
    c.params["bias"] *= 3
    c.assign(layer)
    scaler.step(torch.optim.SGD(layer.parameters(), lr=1))
    assert layer.bias.item() == pytest.approx(before if overflow else before - 3)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_compiled_model_is_captured_and_compiled_again_afterwards(compiled_first):
    torch.compiler.reset()
    (model, x), runs = network(), []
    compiled = torch.compile(
        lambda x: model(x), backend=lambda graph, _: lambda *a: (runs.append(1), graph(*a))[1]
    )
    if compiled_first:
        compiled(x)
    assert_close(captured(model, x, compiled), captured(model, x, model))
    compiled(x)
    assert len(runs) == 1 + compiled_first


def test_a_capture_inside_a_compiled_step():
    torch.compiler.reset()
    model, x = network()
    step = torch.compile(captured, backend="eager")
    assert_close(step(model, x, model), captured(model, x, model))


def test_accumulation_gives_a_record_a_batch_and_the_sum_in_params():
    layer = nn.Linear(2, 1)
    layer.bias.grad = torch.tensor([10.0])
    with regrad.capture(layer) as c:
        for factor in (1, 2):
            (factor * layer(torch.ones(2))).backward()
    assert [record.grad_output.item() for record in c[""]] == [1, 2]
    assert c.params["bias"].item() == 13


def test_passes_over_a_retained_graph_add_up():
    model, x = network()
    once, twice = (captured(model, x, model, passes)[0]["3"][0] for passes in (1, 2))
    assert_close(twice["grad_inputs"]["input"], 2 * once["grad_inputs"]["input"])
    assert_close(twice["grad_outputs"]["output"], 2 * once["grad_outputs"]["output"])


def test_autograd_grad_fills_records_but_not_params():
    model, x = network()
    with regrad.capture(model) as c:
        (dx,) = torch.autograd.grad(model(x).sum(), x)
    assert_close(c["0"][0].grad_input, dx)
    assert not c.params


def test_with_a_gradient_penalty_the_records_are_of_the_final_loss():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), network()[1]

    def penalty(y):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()

    hidden = model[0](x)
    wanted = torch.autograd.grad(penalty(model[1:](hidden)), [hidden, model[0].weight])
    with regrad.capture(model) as c:
        loss = penalty(model(x))
        assert_close(c["2"][0].grad_output, torch.ones(2, 3, 1))
        loss.backward()
    assert_close((c["0"][0].grad_output, c.params["0.weight"]), wanted)
    assert c["2"][0].grad_output is None


def test_batched_gradients_and_torch_func_are_refused():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(regrad.Unsupported, match="batched"), regrad.capture(layer):
        torch.autograd.grad(layer(x), x, torch.eye(2), is_grads_batched=True)
    with pytest.raises(regrad.Unsupported, match=r"torch\.func"), regrad.capture(layer):
        torch.func.jacrev(layer)(x)


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    batches, twin = torch.randn(2, 3, 4), copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin)]
    for step in range(2):
        with regrad.capture(model) as c, regrad.override({torch.round: "identity"}):
            parallel(batches[rank]).round().square().sum().backward()
            if step:
                model.zero_grad(set_to_none=False)
        c.params["0.weight"] *= 2
        c.assign(model)

        y = twin(batches)
        y.backward(y.round())  # the mean over two ranks of 2y
        twin[0].weight.grad *= 2
        assert_close(c["1"][0].grad_output, 2 * y[rank].round())
        assert_close(c.params, {name: p.grad for name, p in twin.named_parameters()})
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # The captured layer's gradients come from an inner pass, and the outer one averages them.
    twin.zero_grad()
    model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=True)
    with regrad.capture(model, "1") as c:
        parallel(batches[rank]).sum().backward()
    (twin(batches).sum() / 2).backward()
    assert_close(c.params["1.weight"], twin[1].weight.grad)
    torch.save(model.state_dict(), Path(folder, f"{rank}.pt"))
    torch.distributed.destroy_process_group()


def test_ranks_stay_identical_with_capture_and_override(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, r, tmp_path], env=env) for r in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), rtol=0, atol=0)


if __name__ == "__main__":
    train_one_rank(int(sys.argv[1]), sys.argv[2])
