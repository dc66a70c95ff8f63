import gzip
import struct

import numpy as np
import pytest

from regrad_bench.data import resolve_data
from regrad_bench.errors import UserError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 6), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3


def idx(array, shape=None):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *shape or array.shape) + (
        array.tobytes()
    )


def write_set(folder, name="{split}-{kind}-idx{n}-ubyte", test="t10k"):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", test):
        for kind, array in (("images", IMAGES), ("labels", LABELS)):
            path = folder / name.format(split=split, kind=kind, n=array.ndim)
            path.write_bytes(gzip.compress(idx(array)) if name.endswith(".gz") else idx(array))


@pytest.mark.parametrize(
    ("below", "name", "test"),
    [
        (".", "{split}-{kind}-idx{n}-ubyte", "t10k"),
        (".", "{split}-{kind}.idx{n}-ubyte", "t10k"),
        (".", "emnist-digits-{split}-{kind}-idx{n}-ubyte.gz", "test"),
        ("raw", "{split}-{kind}-idx{n}-ubyte.gz", "t10k"),
        ("MNIST/raw", "{split}-{kind}-idx{n}-ubyte", "t10k"),
    ],
)
def test_the_usual_spellings_read_alike(tmp_path, pixels, below, name, test):
    write_set(tmp_path / "digits" / below, name, test)
    (tmp_path / "digits" / below / "._train-images-idx3-ubyte").write_bytes(b"junk")
    source = resolve_data(tmp_path / "digits")
    assert (source.label, source.native_size) == ("digits", 6)
    data = source.load(6)
    assert (data.channels, data.num_classes, len(data.train), len(data.validation)) == (1, 3, 11, 1)
    images, labels = pixels(data.test)
    np.testing.assert_array_equal(images[:, 0], IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("t10k-images-idx3-ubyte", idx(IMAGES)[:-1], "is cut short"),
        ("t10k-images-idx3-ubyte", idx(IMAGES)[:9], "ends inside its header"),
        ("t10k-images-idx3-ubyte", idx(IMAGES) + b"\0", "is too long"),
        ("t10k-images-idx3-ubyte", idx(IMAGES[:0]), "holds no images"),
        ("t10k-images-idx3-ubyte", idx(IMAGES[:, :5]), "5×6 px"),
        ("t10k-images-idx3-ubyte", gzip.compress(idx(IMAGES)), "must end in .gz"),
        ("train-images-idx3-ubyte", idx(IMAGES, (2**32 - 1,) * 3), "limit is 268,435,456 pixels"),
        ("train-labels-idx1-ubyte", idx(LABELS[:5]), "has 5 labels"),
        ("train-labels-idx1-ubyte", idx(IMAGES), "not an IDX file of labels"),
        ("t10k-labels-idx1-ubyte", idx(LABELS + 1), "has the label 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, file, content, message):
    write_set(tmp_path)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        resolve_data(tmp_path).load(6)


def test_a_truncated_gzip_is_named_unless_a_plain_copy_lies_beside_it(tmp_path):
    write_set(tmp_path, "{split}-{kind}-idx{n}-ubyte.gz")
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"Cannot read .*{path.name}"):
        resolve_data(tmp_path).load(6)
    write_set(tmp_path)
    assert len(resolve_data(tmp_path).load(6).train) == 11


def test_a_missing_file_is_named(tmp_path):
    write_set(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(UserError, match="t10k-labels-idx1-ubyte"):
        resolve_data(tmp_path)


def test_two_sets_in_one_folder_are_never_mixed(tmp_path):
    write_set(tmp_path / "MNIST" / "raw")
    write_set(tmp_path / "KMNIST" / "raw")
    with pytest.raises(UserError, match="several IDX data sets"):
        resolve_data(tmp_path)
    assert resolve_data(tmp_path / "KMNIST" / "raw").label == "KMNIST"
