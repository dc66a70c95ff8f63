"""A model that is changed or copied while it has a rule."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrizations

import regrad
from regrad import CompressSaved, Mask, PrunedWeights, StraightThrough, TopK

NO_WEIGHT_GRAD = Mask(torch.zeros(()), "weight_grad")
SIGN = StraightThrough(torch.sign)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.head = nn.Linear(4, 3)

    def forward(self, x, scale: float = 1.0):
        return self.head(self.body(x)) * scale

    def training_step(self, x):
        return self.head(self.body(x))


def learns(run, layer):
    layer.zero_grad()
    run(torch.randn(6, 4)).sin().sum().backward()
    return bool(layer.weight.grad.any())


@pytest.mark.parametrize("entry", ["__call__", "forward", "training_step"])
@pytest.mark.parametrize("make", [copy.deepcopy, lambda _: nn.Linear(4, 7)])
def test_the_rule_follows_a_new_head(entry, make):
    model = Net()
    with regrad.apply(model, NO_WEIGHT_GRAD, "head"):
        old, model.head = model.head, make(model.head)
        assert not learns(getattr(model, entry), model.head)
        new, model.head = model.head, old
        assert not learns(getattr(model, entry), old)
    assert learns(old, old) and learns(new, new)
    assert not any("forward" in vars(x) or x._forward_pre_hooks for x in (new, *model.modules()))


def test_the_rule_follows_into_a_new_block_and_through_a_write_to_modules():
    model = Net()
    with regrad.apply(model, NO_WEIGHT_GRAD, ["body.0", "body.1"]):
        model.body = copy.deepcopy(model.body)
        assert not learns(model, model.body[0])
        model.body._modules["0"] = nn.Linear(4, 4)
        assert not learns(model, model.body[0])
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
        assert not learns(model, model.body[1])


def test_a_layer_that_is_replaced_during_a_pause_and_one_that_only_moves():
    model = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4))
    with regrad.apply(model, NO_WEIGHT_GRAD, "1") as handle:
        handle.pause()
        model[1] = nn.Linear(4, 4)
        assert learns(model, model[1])
        handle.resume()
        assert not learns(model, model[1])
        del model[0]
        assert (learns(model, model[0]), learns(model, model[1])) == (False, True)


@pytest.mark.parametrize("rule", [SIGN, Mask(torch.zeros(9, 4), "weight_grad")])
def test_a_rule_that_is_swapped_in_reaches_a_new_layer(rule):
    model = Net()
    with regrad.apply(model, Mask(torch.ones(3, 4), "weight_grad"), "head") as handle:
        model.head = nn.Linear(4, 9, bias=False)
        handle.rule = rule
        x = torch.randn(6, 4)
        rounded = torch.equal(model(x), F.linear(model.body(x), model.head.weight.sign()))
        assert rounded is learns(model, model.head) is (rule is SIGN)


def test_a_handle_that_cannot_resume_stays_paused():
    with regrad.apply(model := Net(), NO_WEIGHT_GRAD, "head") as handle:
        handle.pause()
        model.head = nn.Tanh()
        with pytest.raises(regrad.Unsupported, match="cannot follow"):
            handle.resume()
        assert handle.paused


def test_a_head_can_be_dropped():
    model, x = Net(), torch.randn(6, 4)
    with regrad.apply(model, SIGN, "head"):
        model.head = nn.Identity()
        assert torch.equal(model(x), model.body(x))


def test_the_new_layer_is_held_too():
    model, mask = Net(), torch.eye(3, 4)
    with regrad.apply(model, Mask(mask, "weight_grad"), "head"):
        model.head = nn.Linear(4, 3)
        before = model.head.weight.clone()
        learns(model, model.head)
        torch.optim.AdamW(model.parameters()).step()
    assert torch.equal(model.head.weight != before, mask.bool())


@pytest.mark.parametrize("new", [nn.Tanh(), nn.Sequential(nn.Linear(4, 3)), nn.Linear(4, 9)])
def test_what_the_rule_cannot_follow_raises_at_every_pass(new):
    model = Net()
    with regrad.apply(model, Mask(torch.ones(3, 4), "weight_grad"), "head"):
        model.head = new
        for run in model, model, model.training_step:
            with pytest.raises(regrad.Unsupported, match="'head'"):
                run(torch.randn(6, 4))
    model(torch.randn(6, 4))


@pytest.mark.parametrize("layers", ["head", "body.2"])
def test_a_forward_that_goes_around_the_rule_raises_and_a_wrapper_does_not(layers):
    model = Net()
    layer = model.get_submodule(layers)
    plain = layer.forward
    with regrad.apply(model, Mask(torch.zeros(())), layers):
        ruled = layer.forward
        layer.forward = lambda x: ruled(x)
        assert not learns(model, model.body[0])
        layer.forward = lambda x: plain(x)
        with pytest.raises(regrad.Unsupported, match="goes around its rule"):
            learns(model, model.body[0])
        layer.forward = plain
        assert not learns(model, model.body[0])
        del layer.forward
        assert not learns(model, model.body[0])
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("rule", [CompressSaved(), Mask(torch.ones(()))])
def test_forward_keeps_its_signature(rule):
    model = Net()
    wanted = inspect.signature(model.forward)
    with regrad.apply(model, rule, ""):
        assert inspect.signature(model.forward) == wanted
    model.forward = lambda x, *, flag=True: x
    wanted = inspect.signature(model.forward)
    with regrad.apply(model, rule, ""):
        assert inspect.signature(model.forward) == wanted


def test_fx_keeps_a_rule_on_a_leaf_and_refuses_one_that_it_would_trace_through():
    model = Net()
    with regrad.apply(model, NO_WEIGHT_GRAD):
        assert not learns(fx.symbolic_trace(model), model.head)
    for root, layers in (model, "body"), (model, ""), (model.head, ""):
        with (
            regrad.apply(root, Mask(torch.zeros(())), layers),
            pytest.raises(regrad.Unsupported, match="Remove or pause"),
        ):
            fx.symbolic_trace(root)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused():
    with regrad.apply(model := Net(), SIGN), pytest.raises(regrad.Unsupported, match="Remove"):
        torch.jit.script(model)


def replicate(model):
    """As nn.DataParallel does for each device."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        for key, child in module._modules.items():
            setattr(replica, key, replicas[child])
        for key, parameter in module._parameters.items():
            if parameter is None:
                replica._parameters[key] = None
            else:
                setattr(replica, key, parameter + 0.25)
    return replicas[model]


def test_a_replica_runs_the_rule_on_its_own_weights():
    model, x = nn.TransformerEncoderLayer(4, 2, 4, 0.0), torch.randn(3, 2, 4)
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        moved = parameter.data + 0.25
        parameter.data = moved.sign() if moved.dim() == 2 else moved
    with regrad.apply(model, SIGN):
        torch.testing.assert_close(replicate(model)(x), twin(x))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("rule", [SIGN, PrunedWeights(0.5, passes="both")])
def test_a_copy_computes_what_the_original_does_with_a_dense_backward_pass(duplicate, rule):
    model, x = nn.TransformerEncoderLayer(4, 2, 4, 0.0), torch.randn(3, 2, 4)
    plain = model(x)
    with regrad.apply(model, rule), regrad.apply(model, NO_WEIGHT_GRAD):
        wanted, twin = model(x), duplicate(duplicate(model))
    assert not torch.allclose(wanted, plain)
    assert torch.equal(twin(x), wanted)
    assert learns(twin, twin.linear1) and model.linear1.weight.grad is None
    with regrad.apply(twin, StraightThrough(torch.clone)):
        torch.testing.assert_close(twin(x), plain)
    assert not any("forward" in vars(module) for module in twin.modules())


def test_copies_of_one_layer():
    layer, x = nn.Linear(4, 3, bias=False), torch.randn(2, 4)
    layer.itself = [layer]
    normed = parametrizations.weight_norm(copy.deepcopy(layer))
    wanted = F.linear(x, layer.weight.sign())
    with regrad.apply(layer, SIGN) as handle, regrad.apply(normed, SIGN):
        for twin in copy.deepcopy(layer), copy.deepcopy(normed), saved_and_loaded(layer):
            assert torch.equal(twin(x), wanted) and twin.itself[0] is twin
        shallow = copy.copy(layer)
        shallow.weight = nn.Parameter(-layer.weight)
        assert torch.equal(shallow(x), -wanted)
        handle.pause()
        assert torch.equal(copy.deepcopy(layer)(x), F.linear(x, layer.weight))


@pytest.mark.parametrize("rule", [TopK(k=1), CompressSaved(bits=4), NO_WEIGHT_GRAD])
def test_a_rule_leaves_no_trace_in_a_copy_or_after_its_removal(rule):
    model = nn.TransformerEncoderLayer(4, 2, 4)
    before = [set(vars(module)) for module in model.modules()]
    with regrad.apply(model, rule):
        torch.save(model, file := io.BytesIO())
        twin = copy.deepcopy(model)
    assert b"regrad" not in file.getvalue()
    for each in model, twin:
        assert [set(vars(module)) for module in each.modules()] == before
        for module in each.modules():
            assert type(module._parameters) is dict
            assert not (module._forward_hooks or module._forward_pre_hooks)


def test_a_dropped_model_is_freed():
    regrad.apply(model := Net(), NO_WEIGHT_GRAD)
    learns(model, model.head)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("entry", ["__call__", "training_step"])
def test_compress_saved_works_by_any_entry_and_on_a_new_part(entry):
    model, x = Net(), torch.randn(64, 4)

    def is_dense():
        twin = copy.deepcopy(model)
        grads = (
            torch.autograd.grad(getattr(m, entry)(x).sum(), m.head.weight) for m in (model, twin)
        )
        return torch.equal(*(grad for (grad,) in grads))

    with regrad.apply(model, CompressSaved(bits=2)):
        assert not is_dense()
        model.head = nn.Linear(4, 3)
        assert not is_dense()
    assert is_dense()
