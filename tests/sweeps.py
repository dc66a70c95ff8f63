"""Sweeps of which `make test` runs a few cases, and `make test-all` every one."""

import pytest


def sweep(cases, *, quick):
    """Parameters that are marked slow, but for those in `quick`."""
    assert set(quick) <= set(cases), "a quick case is not in the sweep"
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
