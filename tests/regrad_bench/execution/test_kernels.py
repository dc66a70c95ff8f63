import pytest

from regrad_bench.execution import kernels


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ({"rule": "topk:k=1"}, set()),
        ({"rule": "int8", "method": "exact"}, set()),
        ({"rule": "int8+compress_saved:bits=4"}, {"int8.cpp", "packing.cpp"}),
    ],
)
def test_only_the_kernels_that_a_run_needs_are_built(make_jobs, monkeypatch, flags, more):
    built = set()
    monkeypatch.setattr(kernels, "library", lambda main=None: built.add(main and main.name))
    kernels.build_kernels(make_jobs(**{"method": "auto"} | flags))
    assert built == {None, *more}
