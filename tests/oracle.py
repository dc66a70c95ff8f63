"""The independent reference under a short name. It ships with the contract tests."""

from regrad.testing.oracle import *  # noqa: F403
