import pytest

from regrad_bench.data.loading import MEMORY_VARIABLE


@pytest.fixture(autouse=True)
def decoded(tmp_path_factory, monkeypatch):
    """The folder of decoded sets, in a cache of the test's own."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.delenv(MEMORY_VARIABLE, raising=False)
    return cache / "regrad" / "decoded"


@pytest.fixture
def set_memory(monkeypatch):
    """A function that sets the bytes beyond which a set is streamed."""
    return lambda num_bytes: monkeypatch.setenv(MEMORY_VARIABLE, repr(num_bytes / 2**30))


@pytest.fixture
def pixels():
    """A function that undoes the normalisation of a whole split: (bytes, labels)."""

    def undo(split):
        images, labels = split.batch(range(len(split)))
        return (images * split.std + split.mean).round().numpy(), labels.numpy()

    return undo
