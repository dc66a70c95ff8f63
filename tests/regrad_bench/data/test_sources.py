from types import SimpleNamespace
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from filelock import FileLock, Timeout
from PIL import Image

from regrad_bench.data import DEFAULT_DATA, resolve_data
from regrad_bench.errors import UserError


def test_the_default_set_ships_in_the_package_and_is_balanced():
    source = resolve_data(DEFAULT_DATA)
    data = source.load(source.native_size)
    assert (source.label, data.size, data.channels) == ("fashion-mini", 32, 1)
    assert torch.cat([data.train.labels, data.validation.labels]).bincount().tolist() == [800] * 10
    assert data.test.labels.bincount().tolist() == [150] * 10
    assert data.test.labels[:8].tolist() == [9, 2, 1, 1, 6, 1, 4, 6]  # as Fashion-MNIST begins


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("mnist", "MNIST"),
        ("fashion-mnist", "FashionMNIST"),
        ("cifar10", "CIFAR10"),
        ("cifar100", "CIFAR100"),
    ],
)
def test_named_sets_come_from_torchvision_under_a_lock(
    tmp_path, monkeypatch, pixels, name, class_name
):
    colour = name.startswith("cifar")
    shape = (10, 32, 32, 3) if colour else (10, 28, 28)
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    def dataset(root, train, download):
        assert root == tmp_path / "regrad" / "data"
        with pytest.raises(Timeout):  # another worker would wait
            FileLock(root / f"{name}.lock").acquire(blocking=False)
        if colour:
            return SimpleNamespace(data=images.copy(), targets=list(range(10)))
        return SimpleNamespace(data=torch.tensor(images), targets=torch.arange(10))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, class_name, dataset)
    source = resolve_data(name)
    first = pixels(source.load(source.native_size).test)[0][0]
    expected = np.moveaxis(images[0], -1, 0) if colour else np.pad(images[0], 2)[None]
    np.testing.assert_array_equal(first, expected)


@pytest.mark.parametrize("failure", [URLError("no route"), RuntimeError("Error downloading\nx")])
def test_a_failed_download_says_how_to_pass_a_path(monkeypatch, failure):
    monkeypatch.setattr(torchvision.datasets, "MNIST", Mock(side_effect=failure))
    source = resolve_data("mnist")
    with pytest.raises(UserError, match=r"Cannot download mnist.*--data PATH"):
        source.load(32)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("cifar-10", "Did you mean 'cifar10'"),
        ("phtos", r"Did you mean './photos'"),
        ("photos/pest/train", "no folder photos/pest. Did you mean photos/pets"),
        ("", "Choose from fashion-mini"),
        ("~nobody-at-all/x", "There is no folder"),
        ("photos/pets", "Found no data set"),
        ("set.tar.gz", "is an archive. Unpack it"),
        ("set.ZIP", "is an archive. Unpack it"),
        ("set.ZIP/train", "is an archive. Unpack it"),
        ("train-images-idx3-ubyte.gz", "is a file. Pass a folder of IDX files"),
        ("batches", "pickles"),
        ("x" * 300, "too long|Unknown data set"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_name_or_path_gets_a_way_forward(tmp_path, monkeypatch, typed, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos" / "pets").mkdir(parents=True)
    (tmp_path / "batches").mkdir()
    for name in ("set.tar.gz", "set.ZIP", "train-images-idx3-ubyte.gz", "batches/data_batch_1"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=message):
        resolve_data(typed)


def test_folders_and_code_tell_the_sizes_of_their_classes(tmp_path):
    for name in "a/1", "a/2", "a/3", "b/1":
        (path := tmp_path / "set" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(path)
    (code := tmp_path / "mine.py").write_text(
        "import torch\ndef items(): return [(torch.zeros(4, 4), n) for n in (0, 0, 0, 1)]"
    )
    for source in tmp_path / "set", f"{code}:items":
        assert sorted(resolve_data(source).class_sizes()) == [1, 3]
