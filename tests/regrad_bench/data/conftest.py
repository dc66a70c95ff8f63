import pytest


@pytest.fixture
def pixels():
    """A function that undoes the normalisation of a whole split: (bytes, labels)."""

    def undo(split):
        images, labels = split.batch(range(len(split)))
        return (images * split.std + split.mean).round().numpy(), labels.numpy()

    return undo
