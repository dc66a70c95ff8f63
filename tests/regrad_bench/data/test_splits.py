import numpy as np
import pytest
import torch
from PIL import Image

from regrad_bench.data import DataSource
from regrad_bench.data.splits import Examples
from regrad_bench.errors import UserError


def numbered(count, shape=(3, 8, 8), first=0):
    """Random images, each labelled with its own number."""
    images = np.random.default_rng(first).integers(0, 256, (count, *shape), np.uint8)
    return Examples(images, np.arange(first, first + count))


def load(size=8, **parts):
    return DataSource("made-up", 8, lambda size: parts).load(size)


def test_held_out_splits_are_a_tenth_each_disjoint_and_keep_their_labels(pixels):
    data = load(train=numbered(100))
    splits = [pixels(split) for split in (data.train, data.validation, data.test)]
    assert [len(labels) for _, labels in splits] == [80, 10, 10]
    assert sorted(np.concatenate([labels for _, labels in splits])) == list(range(100))
    for images, labels in splits:
        np.testing.assert_array_equal(images, numbered(100).images[labels])


def test_validation_is_fixed_and_draws_on_no_global_generator():
    state = torch.get_rng_state()
    data = load(train=numbered(100), test=numbered(5))
    assert data.validation.labels.tolist() == [26, 86, 2, 55, 75, 93, 16, 73, 54, 95]
    assert torch.equal(state, torch.get_rng_state())


def test_a_lone_validation_split_serves_as_the_test_split():
    data = load(train=numbered(20), validation=numbered(3, first=5))
    assert data.test.labels.tolist() == [5, 6, 7]
    assert (len(data.train), len(data.validation)) == (18, 2)


def test_statistics_come_from_train_alone():
    data = load(train=numbered(50), test=numbered(9, first=1))
    train = numbered(50).images[data.train.labels.numpy()]
    mean, std = (f(train, (0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    images, labels = data.test.batch(torch.tensor([4, 0]))
    assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)
    np.testing.assert_allclose(
        images, (numbered(9, first=1).images[[4, 0]] - mean) / std, atol=1e-5
    )


def test_a_constant_channel_stays_finite():
    data = load(train=Examples(np.full((9, 1, 8, 8), 7, np.uint8), np.arange(9)))
    assert not data.train.batch([0])[0].any()


@pytest.mark.parametrize(("size", "stored"), [(4, 4), (224, 8)])
def test_resizing_matches_pillow_and_only_shrinking_is_stored(size, stored, pixels):
    test = numbered(1, (1, 8, 12))
    data = load(size, train=numbered(20, (1, 8, 12)), test=test)
    assert (data.train.images.dtype, data.train.images.shape[-1]) == (torch.uint8, stored)
    centre = Image.fromarray(test.images[0, 0, :, 2:10])
    expected = centre.resize((size, size), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels(data.test)[0][0, 0], np.asarray(expected), atol=1)


def test_28_px_images_are_padded_to_32(pixels):
    test = numbered(1, (1, 28, 28))
    data = load(32, train=numbered(20, (1, 28, 28)), test=test)
    np.testing.assert_array_equal(pixels(data.test)[0][0, 0], np.pad(test.images[0, 0], 2))


def test_too_few_images_and_a_size_of_zero_are_refused():
    with pytest.raises(UserError, match="too few training images"):
        load(train=numbered(2))
    with pytest.raises(UserError, match="at least 1 px"):
        load(0, train=numbered(20))
