"""What every rule owes: one answer under each method and layout, with no side effect on tensors."""

from collections.abc import Collection
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import regrad
from regrad.rules.base import GRADIENTS
from regrad.testing import oracle
from regrad.testing.cases import LAYERS, LAYOUTS, make_case


@pytest.mark.filterwarnings("ignore:Using padding='same'")
class RuleContract:
    """The tests that every rule must pass. Subclass it as `Test...` in a pytest file.

    It checks that `verify` passes, that a seed repeats the result, and that no tensor is modified.
    It also checks that a zero dL/dy stays finite, and runs `verify` in bfloat16 and float64 on the
    first layer.

    Attributes:
        rule: The rule to test. Each run gets a copy, so a rule may keep state.
        layers: The names of the cases that the rule is meant for. The test ids show them all.
        methods: The methods to run it with.

    Examples:
        pytest runs every test. Here one is called by hand, and finds a wrong rule:

        >>> class TestHalve(regrad.testing.RuleContract):
        ...     rule = regrad.Transform(lambda grad, ctx: grad / 3)
        ...
        ...     def formula(self, grad, ctx):
        ...         return grad / 2
        >>> TestHalve().test_an_edit_follows_its_formula("linear", "hooks")
        Traceback (most recent call last):
        AssertionError: ...
    """

    rule: regrad.Rule
    layers: Collection[str] = tuple(LAYERS)
    methods: Collection[str] = ("hooks", "function")

    def formula(self, grad: Tensor, ctx: Any) -> Tensor:
        """Override it with an `EditRule`'s `change` written again, and the two are compared."""
        assert isinstance(self.rule, regrad.EditRule)
        return deepcopy(self.rule).change(grad, ctx)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        for argument, values in {"name": self.layers, "method": self.methods}.items():
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, list(values))

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_verify_passes(self, name: str, layout: str, method: str) -> None:
        layer, x, grad = make_case(name, layout)
        report = regrad.verify(
            layer, deepcopy(self.rule), x.requires_grad_(), "", method, lambda y: (y * grad).sum()
        )
        assert report.ok, report

    def test_an_edit_follows_its_formula(self, name: str, method: str) -> None:
        if not isinstance(self.rule, regrad.EditRule):
            pytest.skip("only an EditRule has a formula")
        # Both sides are float64, so that a rule with a threshold makes the same choices in each.
        layer, x, grad = make_case(name, dtype=torch.float64)
        wanted = oracle.dense_gradients(layer, x, grad)
        tensors = {"input": x, "grad_output": grad, "grad_input": wanted["input"], "bias": None}
        tensors |= {key: parameter.detach() for key, parameter in layer.named_parameters()}
        ctx = SimpleNamespace(name="", call=0, **deepcopy(tensors))
        torch.manual_seed(0)
        if self.rule.on == "grad_output":
            wanted = oracle.dense_gradients(layer, x, self.formula(grad.clone(), ctx))
        elif (key := GRADIENTS[self.rule.on]) in wanted:
            wanted[key] = self.formula(wanted[key], ctx)
        oracle.assert_gradients(self._gradients(method, layer, x, grad), wanted)

    def test_it_repeats_under_a_seed_and_changes_no_tensor(self, name: str, method: str) -> None:
        layer, x, grad = make_case(name)
        before = deepcopy((layer.state_dict(), x, grad))
        first, second = (self._gradients(method, layer, x, grad) for _ in range(2))
        torch.testing.assert_close((layer.state_dict(), x, grad), before, rtol=0, atol=0)
        oracle.assert_gradients(second, first)

    def test_a_zero_gradient_stays_finite(self, name: str, method: str) -> None:
        """As behind units that are all dead."""
        layer, x, grad = make_case(name)
        for key, found in self._gradients(method, layer, x, torch.zeros_like(grad)).items():
            assert found.isfinite().all(), f"the gradient of {key} is not finite"

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
    def test_other_dtypes(self, dtype: torch.dtype, method: str) -> None:
        layer, x, _ = make_case(next(iter(self.layers)), dtype=dtype)
        report = regrad.verify(layer, deepcopy(self.rule), x.requires_grad_(), "", method)
        assert report.ok, report

    def _gradients(self, method: str, layer: nn.Module, x: Tensor, grad: Tensor) -> oracle.ByName:
        """Those that the rule leaves connected."""
        tensors = {"input": x.detach().requires_grad_(), **dict(layer.named_parameters())}
        with regrad.apply(layer, deepcopy(self.rule), "", method):
            torch.manual_seed(0)
            output = layer(tensors["input"])
            found = torch.autograd.grad(output, list(tensors.values()), grad, allow_unused=True)
        return {key: g.to_dense() for key, g in zip(tensors, found, strict=True) if g is not None}
