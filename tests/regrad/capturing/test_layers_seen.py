"""A capture has each call's own gradients, however the model is wired, and changes none."""

import copy
import gc
import io
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import regrad


class Wired(nn.Module):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def by_hand(model, names, run):
    """Each call's (dL/dy, dL/dx), from private copies of its input and its output."""
    model, kept = copy.deepcopy(model), {name: [] for name in names}

    def isolate(name, forward):
        def call(x):
            x = x.clone()
            y = forward(x.clone()).clone()
            kept[name].append((y, x))
            for tensor in (x, y):
                if tensor.requires_grad:
                    tensor.retain_grad()
            return y.clone()

        return call

    for name in names:
        layer = model.get_submodule(name)
        layer.forward = isolate(name, layer.forward)
    run(model).backward()
    return {name: [(y.grad, x.grad) for y, x in calls] for name, calls in kept.items()}


def check(model, x, layers=None):
    def run(model):
        model.zero_grad()
        torch.manual_seed(1)
        return model(x).sin().sum()

    run(model).backward()
    plain = [p.grad for p in model.parameters()]
    with regrad.capture(model, layers) as c:
        run(model).backward()
    assert_close([p.grad for p in model.parameters()], plain, rtol=0, atol=0)
    found = {name: [(r.grad_output, r.grad_input) for r in records] for name, records in c.items()}
    assert_close(found, by_hand(model, list(c), run), rtol=1e-4, atol=1e-5)
    return c


def leaves(_, module):
    return not list(module.children())


def hooks_on(model):
    tables = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
    on_modules = sum(len(getattr(m, table)) for m in model.modules() for table in tables)
    return on_modules + sum(len(p._post_accumulate_grad_hooks or ()) for p in model.parameters())


def add_in_place(m, x):
    x = m.a(x)
    y = m.b(x)
    y += x
    return y.relu_()


def read_then_write(m, x):
    y = m.a(x)
    early = y * 3
    return m.b(y.mul_(2)) + early


WIRINGS = {
    "called three times": lambda m, x: m.a(m.b(m.a(m.a(x).tanh()))),
    "skip connection": lambda m, x: (h := m.a(x)) + m.b(h) + m.b(h).cos(),
    "in-place add and relu": add_in_place,
    "in-place layer": lambda m, x: m.b(m.relu(m.a(x))),
    "read, then written": read_then_write,
    "part written": lambda m, x: m.b((y := m.a(x), y[..., :2].mul_(3))[0]),
    "identity beside a skip": lambda m, x: m.same(h := m.a(x)).exp() + h,
    "identity, then in place": lambda m, x: m.b(m.relu(m.same(m.a(x)))),
    "view, then in place": lambda m, x: m.flat(m.a(x)).relu_(),
    "view beside a skip": lambda m, x: m.flat(h := m.a(x)).exp().sum() + h,
    "unused call": lambda m, x: (m.b(m.a(x)), m.a(x))[1],
}


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])  # Linear returns a view for the second
@pytest.mark.parametrize("needs_grad", [True, False])
@pytest.mark.parametrize("wiring", WIRINGS)
def test_each_call_has_its_own_gradients(wiring, needs_grad, shape):
    layers = {"relu": nn.ReLU(inplace=True), "same": nn.Identity(), "flat": nn.Flatten(0)}
    model = Wired(WIRINGS[wiring], a=nn.Linear(4, 4), b=nn.Linear(4, 4), **layers)
    check(model, torch.randn(shape, requires_grad=needs_grad), leaves)


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x.cos())


@pytest.mark.parametrize(
    ("make", "dims"),
    [
        (lambda: nn.Conv2d(2, 4, 3, stride=2, dilation=2, groups=2, bias=False), 2),
        (lambda: nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect", groups=2), 2),
        (lambda: nn.Conv3d(2, 2, 2), 3),
        (lambda: nn.ConvTranspose1d(2, 3, 3, stride=2), 1),
        (lambda: Doubled(2, 3, 3), 1),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), 1),
        (lambda: nn.Conv1d(2, 3, 3).requires_grad_(False), 1),
    ],
)
def test_any_kind_of_layer(make, dims):
    model = nn.Sequential(make(), nn.ReLU(inplace=True))
    c = check(model, torch.randn(2, 2, *[6] * dims, requires_grad=True))
    assert_close(c.params, {n: p.grad for n, p in model.named_parameters() if p.requires_grad})


def test_a_first_layer_has_no_grad_input_unless_its_input_needs_one():
    layer = nn.Linear(2, 3)
    with regrad.capture(layer) as c:
        layer(torch.ones(1, 2)).sum().backward()
    assert c[""][0].grad_input is None
    assert_close(c[""][0].grad_output, torch.ones(1, 3))
    assert list(c.params) == ["weight", "bias"]


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Mixer(nn.Module):
    def forward(self, a, scale=None, *, extra):
        return {"sum": a + extra["b"], "more": (None, Pair(a * scale, a.argmax()))}


def test_keyword_inputs_and_nested_outputs_go_by_name():
    layer, a, b = Mixer(), torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with regrad.capture(layer, Mixer) as c:
        out = layer(extra={"b": b}, scale=torch.tensor(5.0), a=a)
        (2 * out["sum"] + 3 * out["more"][1].left + a).sum().backward()
    (record,), ones = c[""], torch.ones(2)
    assert_close(record.grad_inputs, {"a": 17 * ones, "scale": None, "extra.b": 2 * ones})
    wanted = {"output.sum": 2 * ones, "output.more.1.left": 3 * ones, "output.more.1.right": None}
    assert_close(record.grad_outputs, wanted)
    assert_close((record.grad_output, record.grad_input), (2 * ones, 17 * ones))


def test_a_recurrent_layer_with_a_tuple_state():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    with regrad.capture(lstm, nn.LSTM) as c:
        y, (_, cell) = lstm(x)
        (y.sum() + 2 * cell.sum()).backward()
    wanted = {"output.0": torch.ones_like(y), "output.1.0": None, "output.1.1": 2 + 0 * cell}
    assert_close(c[""][0].grad_outputs, wanted)
    assert_close(c[""][0].grad_input, x.grad)


@pytest.mark.parametrize(
    "wiring", [lambda _, x: torch.distributions.Normal(x, 1), lambda _, x: Pair(x, x * 2)]
)
def test_an_output_that_cannot_be_reached_is_refused(wiring):
    model = nn.Sequential(Wired(wiring))
    with pytest.raises(regrad.Unsupported, match="layer '0' returns a"), regrad.capture(model, "0"):
        model(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("method", ["hooks", "function", "fused_cpu"])
@pytest.mark.parametrize("shape", [(1, 4), (1, 1, 4)])
@pytest.mark.parametrize("rule_first", [True, False])
def test_grad_output_is_before_a_rule_and_the_rest_after_it(method, shape, rule_first):
    layer, x = nn.Linear(4, 3), torch.randn(shape, requires_grad=True)
    grad = torch.tensor([1.0, -3.0, 2.0]).expand(*shape[:-1], 3)
    blocks = [lambda: regrad.apply(layer, regrad.TopK(k=1), method=method)]
    blocks.insert(rule_first, lambda: regrad.capture(layer))
    with blocks[0]() as first, blocks[1]() as second:
        layer(x).mul_(1).backward(grad)
    c = second if rule_first else first
    assert_close(c[""][0].grad_output, grad)
    assert_close(c[""][0].grad_input, -3 * layer.weight[1].view(shape))
    assert_close(c.params["bias"], torch.tensor([0.0, -3.0, 0.0]))


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
def test_an_overridden_in_place_op_is_seen_on_both_sides(shape):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    with regrad.override({torch.relu: lambda grad, x: 3 * grad}):
        c = check(model, torch.randn(shape), leaves)
    assert_close(c["0"][0].grad_output, 3 * c["2"][0].grad_input)


def test_captures_nest():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Identity()), torch.ones(1, 2)
    with regrad.capture(model, leaves) as outer:
        with regrad.capture(model, "1") as inner:
            model(x).sum().backward()
        (2 * model(x)).sum().backward()
    assert_close([r.grad_input for r in inner["1"]], [x])
    assert_close([r.grad_input for r in outer["1"]], [x, 2 * x])


def test_a_copy_made_in_the_block_is_independent():
    model, file = nn.Sequential(nn.Linear(2, 2)), io.BytesIO()
    with regrad.capture(model) as c:
        torch.save(model, file)
        file.seek(0)
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            twin(torch.ones(1, 2)).sum().backward()
        assert (c["0"], c.params) == ([], {})
        assert list(model.state_dict()) == ["0.weight", "0.bias"]
        model.double()(torch.ones(1, 2).double()).sum().backward()
    assert c.params["0.bias"].dtype == c["0"][0].grad_output.dtype == torch.float64


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_backward", [True, False])
def test_an_exception_leaves_nothing_behind(error, in_backward):
    def fail(*_):
        raise error

    def wiring(m, x):
        y = m.a(x)
        y.register_hook(fail) if in_backward else fail()
        return y

    model, stance = Wired(wiring, a=nn.Linear(2, 2)), torch._dynamo.eval_frame._stance
    with pytest.raises(error), regrad.capture(model, ["", "a"]):
        model(torch.ones(1, 2)).sum().backward()
    assert hooks_on(model) == 0
    assert torch._dynamo.eval_frame._stance == stance


def test_a_lazy_layer_is_refused_and_the_others_are_left_clean():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2))
    with pytest.raises(regrad.Unsupported, match=r"1\.weight"), regrad.capture(model):
        pass
    assert hooks_on(model[0]) == 0


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_has_an_empty_record(off):
    layer = nn.Linear(2, 2)
    with regrad.capture(layer) as c, off():
        layer(torch.ones(1, 2))
    assert [(r.grad_output, r.grad_input) for r in c[""]] == [(None, None)]


def test_a_capture_that_has_its_gradients_ignores_later_passes():
    layer = nn.Linear(2, 1)
    with regrad.capture(layer) as c:
        (loss := layer(torch.ones(2))).backward(retain_graph=True)
    loss.backward()
    assert c[""][0].grad_output.item() == c.params["bias"].item() == 1


def test_a_later_pass_that_fails_leaves_nothing_behind():
    layer, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with regrad.capture(layer) as c:
        loss = layer(x)
    with pytest.raises(KeyError, match="No backward"):
        c.params["weight"]
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert hooks_on(layer) == 0


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_one_channels_last_image_keeps_its_strides(activations, needs_grad):
    model = nn.Sequential(nn.Identity(), nn.BatchNorm2d(4))
    x = torch.randn(1, 5, 5, 4).permute(0, 3, 1, 2).requires_grad_(needs_grad)
    grad, strides = torch.randn(1, 4, 5, 5), []
    wanted = torch.autograd.grad(model(x.contiguous()), model[1].weight, grad)[0]
    model[1].register_forward_pre_hook(lambda _, args: strides.append(args[0].stride()))
    with regrad.capture(model, leaves, activations=activations) as c:
        model(x).backward(grad)
    assert strides == [x.stride()]
    assert_close(c.params["1.weight"], wanted)


def test_memory_is_flat_over_many_steps():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))

    def objects_after(steps):
        for _ in range(steps):
            with regrad.capture(model, leaves) as c, regrad.override({torch.relu: "identity"}):
                model(torch.ones(1, 1, 2)).sum().backward()
            c.assign(model)
        return len(gc.get_objects())

    gc.collect()
    gc.disable()  # gradients must not wait for the cycle collector
    try:
        before = objects_after(20)
        assert objects_after(200) - before < 100
    finally:
        gc.enable()


def test_a_timm_resnet():
    import timm

    model = timm.models.ResNet(timm.models.resnet.BasicBlock, [1] * 4, channels=(8, 8, 8, 8))
    blocks = timm.models.resnet.BasicBlock
    c = check(model, torch.randn(2, 3, 64, 64), [leaves, blocks])
    assert c["layer1.0.drop_block"][0].grad_input is not None


@pytest.mark.parametrize("kind", ["ViT", "Bert"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_hugging_face_models(kind, reentrant):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"image_size": 8, "patch_size": 4} if kind == "ViT" else {"vocab_size": 20}
    config = getattr(transformers, f"{kind}Config")(intermediate_size=8, **sizes, **more)
    inner = getattr(transformers, f"{kind}Model")(config)
    x = torch.randn(2, 3, 8, 8) if kind == "ViT" else torch.randint(20, (2, 5))
    model = Wired(lambda m, x: m.inner(x).pooler_output, inner=inner)
    wanted = check(model, x)
    if reentrant is not None:
        inner.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    with regrad.capture(model, lambda *_: True) as c:
        model(x).sin().sum().backward()
    for name in wanted:
        assert_close([vars(r) for r in c[name]], [vars(r) for r in wanted[name]])
    assert c["inner"][0].grad_outputs["output.pooler_output"].shape == (2, 8)
