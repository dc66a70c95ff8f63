"""What regrad assumes of torch's internals. A failure after an upgrade names the broken part."""

import ctypes
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from regrad._torch import (
    autograd,
    checkpointing,
    compiler,
    dispatch,
    distributed,
    native,
    pytree,
    recomputation_scope,
    stack,
)


def leaf():
    return torch.ones(2, requires_grad=True)


class Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, probe):
        ctx.probe = probe
        probe()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.probe()
        return grad, None


def in_both_passes(probe, **how):
    seen = []
    output = Probe.apply(leaf(), lambda: seen.append(probe()))
    output.sum().backward(**how)
    return seen, output.grad_fn


def test_autograd_tells_the_passes_apart():
    assert in_both_passes(autograd.in_backward)[0] == [False, True]
    assert in_both_passes(autograd.in_function_forward)[0] == [True, False]
    assert (
        in_both_passes(autograd.backward_pass_id)[0] != in_both_passes(autograd.backward_pass_id)[0]
    )
    seen, node = in_both_passes(autograd.running_node)
    assert seen == [None, node] and type(node).__name__ == autograd.node_name(Probe)
    for retain in False, True:
        assert in_both_passes(autograd.retains_graph, retain_graph=retain)[0][1] is retain


def test_autograd_numbers_its_nodes():
    number = autograd.next_node_number()
    assert (leaf() * 2).grad_fn._sequence_nr() == number == autograd.next_node_number() - 1


@pytest.mark.parametrize("when", [autograd.at_end_of_pass, autograd.after_backward])
def test_autograd_calls_back_once_the_gradients_are_there(when):
    x, seen = leaf(), []
    (y := x * 2).register_hook(lambda _: when(lambda: seen.append(x.grad.tolist())))
    y.sum().backward()
    assert seen == [[2, 2]]


def test_autograd_shows_the_saved_tensor_hooks():
    hooks = lambda x: x, lambda x: x
    with saved_tensors_hooks(*hooks):
        assert tuple(autograd.outer_hooks()) == hooks
        with autograd.own_hooks(lambda x: "packed", lambda _: torch.zeros(2)):
            (x := leaf()).square().sum().backward()
    assert autograd.outer_hooks() is None and not x.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_shows_its_region_in_both_passes(reentrant):
    seen = []

    def region(x):
        found = checkpointing.position(), checkpointing.repeated_region()
        seen.append((*found, checkpointing.dropping_hook()))
        return x.sin()

    checkpoint(region, leaf(), use_reentrant=reentrant).sum().backward()
    (first, nothing, hook), (second, repeated, _) = seen
    (owner,) = first.regions
    assert (nothing, repeated, second.regions) == (None, id(owner), [])
    assert checkpointing.is_reentrant(owner) is reentrant is (hook is None)
    assert checkpointing.is_non_reentrant(owner) is second.discarded is (not reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_scope_surrounds_the_second_pass(reentrant):
    events = []

    def scope():
        events.append("scope")
        return nullcontext()

    def region(x):
        events.append("pass")
        for each in checkpointing.position().regions:
            recomputation_scope.follow(each, scope)
        return x.sin()

    checkpoint(region, leaf(), use_reentrant=reentrant).sum().backward()
    assert events == ["pass", "scope", "pass"]


def test_the_compiler_runs_a_function_while_tracing_and_leaves_another_alone():
    torch.compiler.reset()
    calls = []
    note = compiler.at_trace_time(lambda: calls.append("traced"))

    def run(x):
        note()
        return x + 1

    compiled = torch.compile(run, backend="eager", fullgraph=True)
    compiled(leaf()), compiled(leaf())
    assert calls == ["traced"] and compiler.compiler_is_loaded()
    for disable in compiler.never_compiled, compiler.uncompiled:
        inner = disable(lambda x: x + torch.compiler.is_compiling())
        assert torch.compile(lambda x, f=inner: f(x), backend="eager")(torch.zeros(())) == 0


def test_fx_shows_that_it_is_tracing():
    seen = []

    class Model(nn.Module):
        def forward(self, x):
            seen.append(compiler.is_tracing())
            return x

    Model()(1), fx.symbolic_trace(Model())
    assert seen == [False, True]


class Names(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_dispatch_opens_a_python_function_and_the_stack_of_modes():
    x = leaf()
    with Names() as mode:
        assert dispatch.function_modes()[-1] is mode
        F.normalize(x, dim=0)
        whole, mode.seen = mode.seen, []
        dispatch.python_body(F.normalize)(x, dim=0)
        dispatch.push_mode(popped := dispatch.pop_mode())
    assert whole == ["normalize"] and "clamp_min" in mode.seen and popped is mode
    assert dispatch.python_body(F.multi_head_attention_forward)


def test_dispatch_hides_ops_from_subclasses_and_a_selective_checkpoint():
    class Marked(torch.Tensor):
        pass

    seen = []

    def region(x):
        with dispatch.own_ops():
            assert type(x.as_subclass(Marked).cos()) is torch.Tensor
        return x.sin()

    def policy(_, op, *args, **kwargs):
        seen.append(op)
        return False

    contexts = partial(create_selective_checkpoint_contexts, policy)
    checkpoint(region, leaf(), use_reentrant=False, context_fn=contexts)
    assert torch.ops.aten.sin.default in seen and torch.ops.aten.cos.default not in seen


def test_dispatch_knows_transforms_and_ops():
    seen = []

    def probe(x):
        seen.append((dispatch.in_functorch_transform(), dispatch.is_vectorized(x)))
        return x

    torch.func.vmap(probe)(probe(torch.ones(2)))
    assert seen == [(False, False), (True, True)]
    assert dispatch.has_storage(leaf()) and not dispatch.has_storage(leaf().to_sparse())
    assert isinstance(torch.ops.aten.sin.default, dispatch.OpOverload)
    assert torch.ops.aten.sin.__module__.startswith(dispatch.OPS_MODULE)
    assert dispatch.stock_attention is F.scaled_dot_product_attention


def test_pytree_walks_containers():
    doubled = pytree.tree_map_only(int, lambda n: 2 * n, {"a": (1, [2, "b"])})
    assert pytree.tree_leaves(doubled) == [2, 4, "b"]


def test_native_finds_the_thread_pool():
    ran = []
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ran.append)
    parallel = ctypes.CFUNCTYPE(None, type(task), ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel(native.thread_pool())(task, None, 2, 0)
    assert len(ran) == 2


def test_the_stack_shows_the_pass_and_forgets_it_at_its_end():
    seen = []

    class Model(nn.Sequential):
        def forward(self, x):
            self.step(x)

        def step(self, x):
            found = stack.outermost_module_call(), stack.pass_outside(self[0], any_tensor)
            seen.append([token and weakref.ref(token) for token in found])
            assert stack.pass_outside(self, any_tensor) is None or found[0] is None

    def any_tensor(arguments):
        return any(map(torch.is_tensor, arguments))

    model = Model(nn.Identity())
    model(leaf()), model.step(leaf()), model.step(1)
    assert [list(map(bool, tokens)) for tokens in seen] == [[1, 1], [0, 1], [0, 0]]
    assert not any(token and token() for tokens in seen for token in tokens)


def test_the_stack_shows_how_a_parameter_is_fetched(monkeypatch):
    monkeypatch.setattr(stack, "_PASSING_ON", (*stack._PASSING_ON, __name__))

    class Watched(dict):
        def __getitem__(self, key):
            return stack.read_as_attribute("__getattr__")

    layer, computed = nn.Linear(1, 1), nn.Linear(1, 1)
    layer._parameters = Watched(layer._parameters)
    assert (layer.weight, layer._parameters["weight"]) == (True, False)
    parametrize.register_parametrization(computed, "weight", nn.Identity())
    chain = computed.parametrizations.weight
    chain.register_forward_hook(lambda *_: stack.read_as_attribute("get_parametrized"))
    assert (computed.weight, chain()) == (True, False)


def test_distributed_shows_the_wrapper_whose_forward_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        layer = nn.Linear(1, 1)
        layer.register_forward_hook(lambda *_: seen.append(distributed.running_ddp()))
        wrapper, seen = nn.parallel.DistributedDataParallel(layer), []
        for each in wrapper, layer:
            each(torch.ones(1))
        assert seen == [wrapper, None]
    finally:
        torch.distributed.destroy_process_group()
