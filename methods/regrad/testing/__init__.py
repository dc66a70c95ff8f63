"""regrad's contract tests, for a rule or a method of your own. They need pytest."""

import pytest

pytest.register_assert_rewrite(
    "regrad.testing.method_contract", "regrad.testing.oracle", "regrad.testing.rule_contract"
)

from regrad.testing.method_contract import MethodContract  # noqa: E402
from regrad.testing.rule_contract import RuleContract  # noqa: E402

__all__ = ["MethodContract", "RuleContract"]
