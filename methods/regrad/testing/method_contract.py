"""What every method owes: for each rule and layer, float64 dense autograd's answer or a refusal."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import regrad
from regrad import PrunedWeights, Rule, Sample, TopK
from regrad.testing import oracle
from regrad.testing.cases import LAYERS, LAYOUTS, RULES, make_case


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*scope='map'")
class MethodContract:
    """The tests that every method must pass. Subclass it as `Test...` in a pytest file.

    It compares the method with an independent float64 reference, for each rule setting and layer.
    Cases that the method refuses are skipped, but refusing all of them fails. Whatever `layers`
    says, one Linear and one Conv2d are also tested with frozen tensors, under two rules at once,
    and in half precision.

    Attributes:
        method: The method to test.
        layers: The names of the cases to go through. The test ids show them all.
        device: The device to run on.

    Examples:
        pytest runs every test. Here one is called by hand, and finds that the rule is ignored:

        >>> class Dense(regrad.CustomMethod):
        ...     def refusal(self, job): ...
        ...
        ...     def gradients(self, call, grad, needs):
        ...         return call.op.backward(grad, call.input, call.weight, needs)
        >>> class TestDense(regrad.testing.MethodContract):
        ...     method = Dense()
        >>> with regrad.register_method("dense", TestDense.method):
        ...     TestDense().test_one_gradient_alone("linear", "weight", "dense", "cpu")
        Traceback (most recent call last):
        AssertionError: ...
    """

    method: regrad.CustomMethod
    layers: Collection[str] = tuple(LAYERS)
    device = "cpu"

    def takes(self, method: str, rule: Rule, layer: nn.Module) -> bool | None:
        """Override it to say what must run (True) and what must be refused (False).

        With None, the default, a refusal skips the case.
        """
        return None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", list(self.layers))

    @pytest.fixture
    def method_name(self) -> Iterator[str]:
        """A fixture that registers `method` for one test, and gives its name."""
        name = type(self.method).__name__
        with regrad.register_method(name, self.method):
            yield name

    @pytest.fixture
    def method_device(self) -> torch.device:
        """A fixture that gives `device`."""
        return torch.device(self.device)

    @pytest.fixture(autouse=True)
    def _as_on_the_cpu(self, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
        """The expected gradients are made on the CPU, and so a Sample must draw there."""
        draw = Sample.draw

        def draw_on_the_cpu(rule: Sample, grad: Tensor) -> tuple[Tensor, int]:
            starts, examples = draw(rule, grad.cpu())
            return starts.to(grad.device), examples

        monkeypatch.setattr(Sample, "draw", draw_on_the_cpu)
        # `allow_tf32` can always be written, but not read once a user has set `fp32_precision`.
        cudnn: Any = torch.backends.cudnn
        before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        cudnn.allow_tf32 = False
        yield
        cudnn.allow_tf32 = "tf32" in before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before

    def test_it_takes_some_case(self, method_name: str, method_device: torch.device) -> None:
        for rule, case in product(RULES.values(), self.layers):
            layer = make_case(case)[0].to(method_device)
            with suppress(regrad.Unsupported):
                regrad.apply(layer, rule, method=method_name).remove()
                return
        pytest.fail(f"{method_name} refuses every case, so the contract has tested nothing")

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
    def test_method_computes_the_rule(
        self, rule: Rule, case: str, layout: str, method_name: str, method_device: torch.device
    ) -> None:
        layer, x, grad = make_case(case, layout)
        if self._refuses(method_name, rule, layer, method_device):
            return
        wanted = expected(rule, layer, x, grad)
        stock = layer.to(method_device)(x := x.to(method_device))
        with regrad.apply(layer, rule, method=method_name) as handle:
            oracle.assert_gradients(gradients_of(layer, x, grad), wanted)
            assert method_name in ("auto", handle.methods[""])
            if getattr(rule, "passes", None) != "both":
                torch.testing.assert_close(layer(x), stock, rtol=1e-6, atol=1e-6)
        if method_name == "auto":
            assert regrad.verify(layer, rule, x.requires_grad_()).ok

    @pytest.mark.parametrize("name", ["linear", "conv"])
    @pytest.mark.parametrize(
        ("dtype", "tolerance"), [(torch.bfloat16, 1.6e-2), (torch.float16, 2e-3)], ids=str
    )
    def test_half_precision(
        self,
        name: str,
        dtype: torch.dtype,
        tolerance: float,
        method_name: str,
        method_device: torch.device,
    ) -> None:
        rule, (layer, x, grad) = RULES["example"], make_case(name, dtype=dtype)
        if self._refuses(method_name, rule, layer, method_device):
            return
        wanted = expected(rule, layer, x, grad)
        with regrad.apply(layer.to(method_device), rule, method=method_name):
            found = gradients_of(layer, x, grad)
        assert {gradient.dtype for gradient in found.values()} == {dtype}
        oracle.assert_gradients(found, wanted, tolerance)

    @pytest.mark.parametrize("name", ["linear", "conv"])
    @pytest.mark.parametrize("only", ["input", "weight", "bias"])
    def test_one_gradient_alone(
        self, name: str, only: str, method_name: str, method_device: torch.device
    ) -> None:
        """As in a first layer, or a frozen one."""
        self._check_alone(RULES["example"], name, only, method_name, method_device)

    @pytest.mark.parametrize("name", ["linear", "conv"])
    @pytest.mark.parametrize("only", ["input", "weight", "bias"])
    @pytest.mark.parametrize("rule", ["sample by variance", "pruned both"])
    def test_one_gradient_alone_under_other_rules(
        self, rule: str, name: str, only: str, method_name: str, method_device: torch.device
    ) -> None:
        self._check_alone(RULES[rule], name, only, method_name, method_device)

    @pytest.mark.parametrize("scope", ["example", "map", "channel"])
    def test_an_empty_batch_gives_zero_gradients(
        self, scope: Any, method_name: str, method_device: torch.device
    ) -> None:
        rule, layer = TopK(keep=0.5, scope=scope), nn.Conv2d(2, 3, 3)
        if self._refuses(method_name, rule, layer, method_device):
            return
        with regrad.apply(layer.to(method_device), rule, method=method_name):
            layer(torch.randn(0, 2, 5, 5, device=method_device)).sum().backward()
        assert layer.weight.grad is not None
        assert not layer.weight.grad.any()

    @pytest.mark.parametrize("name", ["linear", "conv"])
    def test_topk_composes_with_pruned_weights(
        self, name: str, method_name: str, method_device: torch.device
    ) -> None:
        top_k, pruned = RULES["example"], RULES["pruned backward"]
        layer, x, grad = make_case(name)
        if self._refuses(method_name, top_k, layer, method_device):
            return
        wanted = expected(pruned, layer, x, oracle.top_k(layer, grad, keep=0.2))
        alone = expected(top_k, layer, x, grad)
        with regrad.apply(layer.to(method_device), top_k, method=method_name):
            try:
                second = regrad.apply(layer, pruned)
            except regrad.Unsupported as refusal:
                if self.takes(method_name, top_k, layer):
                    raise
                pytest.skip(str(refusal))
            with second:
                oracle.assert_gradients(gradients_of(layer, x, grad), wanted)
            oracle.assert_gradients(gradients_of(layer, x, grad), alone)

    def _check_alone(
        self, rule: Rule, name: str, only: str, method: str, device: torch.device
    ) -> None:
        layer, x, grad = make_case(name)
        if self._refuses(method, rule, layer, device):
            return
        wanted = expected(rule, layer, x, grad)[only]
        layer, x = layer.to(device).requires_grad_(False), x.to(device)
        tensor = {"input": x, "weight": layer.weight, "bias": layer.bias}[only].requires_grad_()
        with regrad.apply(layer, rule, method=method):
            (found,) = torch.autograd.grad(layer(x), tensor, grad.to(device))
        oracle.assert_gradients({only: found.cpu()}, {only: wanted})

    def _refuses(self, method: str, rule: Rule, layer: nn.Module, device: torch.device) -> bool:
        """True for a refusal that `takes` asks for. One that it leaves open skips the test."""
        takes = self.takes(method, rule, layer.to(device))
        try:
            regrad.apply(layer, rule, method=method).remove()
        except regrad.Unsupported as refusal:
            if takes:
                raise
            if takes is None:
                pytest.skip(str(refusal))
            assert f"{method} cannot do" in str(refusal)
            return True
        assert takes is not False, f"{method} should refuse {rule} on {layer}"
        layer.cpu()
        return False


def gradients_of(layer: Any, x: Tensor, grad: Tensor) -> oracle.ByName:
    """Computed on the layer's device, and brought to the CPU."""
    device = layer.weight.device
    found = oracle.gradients(layer, x.to(device), grad.to(device))
    return {name: gradient.cpu() for name, gradient in found.items()}


def expected(rule: Rule, layer: Any, x: Tensor, grad: Tensor) -> oracle.ByName:
    """The oracle's gradients. For a Sample, those of the next draw."""
    dense = oracle.dense_gradients(layer, x, grad)
    if isinstance(rule, PrunedWeights):
        assert rule.ratio is not None
        mask = oracle.weights_that_stay(layer.weight, rule.ratio)
        dense["input"] = oracle.dense_gradients(layer, x, grad, mask)["input"]
        return dense | {"weight": dense["weight"] * (mask if rule.passes == "both" else 1)}
    if isinstance(rule, Sample):
        for_input, for_weight = _sampled(rule, layer, grad)
        dense["input"] = oracle.dense_gradients(layer, x, for_input)["input"]
        return dense | {"weight": oracle.dense_gradients(layer, x, for_weight)["weight"]}
    assert isinstance(rule, TopK)
    kept = oracle.top_k(layer, grad, rule.scope, keep=rule.keep, k=rule.k)
    sparse = oracle.dense_gradients(layer, x, kept)
    return sparse | ({"bias": dense["bias"]} if rule.dense_bias and "bias" in dense else {})


def _sampled(rule: Sample, layer: nn.Module, grad: Tensor) -> Iterator[Tensor]:
    """The masks that the next draw will give in any method, with the oracle's probabilities."""
    batch = oracle.as_batch(layer, grad)
    with torch.random.fork_rng([]):
        selection = rule.select(batch)
    for pick, budget in zip(selection, rule.budgets, strict=True):
        p = oracle.sample_probabilities(batch, rule.scope, *budget)
        yield (batch / p).where(pick.mask, 0).reshape(grad.shape)
