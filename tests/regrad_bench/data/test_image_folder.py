import shutil
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from regrad_bench.data import resolve_data, splits
from regrad_bench.errors import UserError

GREYS = {"café": 40, "dog days": 200}


def write_classes(folder, count=5, mode="RGB", classes=GREYS):
    for name, grey in classes.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (8, 8), grey).convert(mode).save(folder / name / f"{number}.png")


def load(folder, size=8):
    return resolve_data(folder).load(size)


@pytest.fixture
def odd_one(tmp_path):
    """A grey set whose test split is to hold one image: the path to save it at, less the suffix."""
    write_classes(tmp_path / "train", mode="L")
    (tmp_path / "test" / "café").mkdir(parents=True)
    return tmp_path / "test" / "café" / "odd"


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        (["."], (8, 1, 1)),
        (["train"], (8, 1, 1)),
        (["train", "test"], (9, 1, 10)),
        (["Train", "Val"], (9, 1, 10)),
        (["train", "valid", "test"], (10, 10, 10)),
    ],
)
def test_each_layout_gives_three_labelled_splits(tmp_path, pixels, folders, sizes):
    for name in folders:
        write_classes(tmp_path / name)
    data = load(tmp_path)
    assert (data.channels, data.num_classes) == (3, 2)
    for split, size in zip((data.train, data.validation, data.test), sizes, strict=True):
        images, labels = pixels(split)
        assert len(labels) == size
        np.testing.assert_array_equal(images.mean((1, 2, 3)), np.array([40, 200])[labels])


def test_junk_is_ignored(tmp_path):
    write_classes(tmp_path)
    for junk in (".DS_Store", "café/._0.png", "café/Thumbs.db", "café/.ipynb_checkpoints/0.png"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_bytes(b"junk")
    (tmp_path / "__MACOSX").mkdir()
    data = load(tmp_path)
    assert (data.num_classes, len(data.train)) == (2, 8)


@pytest.mark.parametrize(
    ("mode", "suffix", "channels"),
    [
        ("L", ".JPG", 1),
        ("LA", ".png", 1),
        ("P", ".gif", 3),
        ("RGBA", ".PNG", 3),
        ("CMYK", ".tif", 3),
    ],
)
def test_modes_suffixes_and_sizes_mix(tmp_path, odd_one, pixels, mode, suffix, channels):
    Image.new("L", (31, 17), 102).convert(mode).save(odd_one.with_suffix(suffix))
    assert resolve_data(tmp_path).native_size == 8
    images, _ = pixels(load(tmp_path, 12).test)
    np.testing.assert_allclose(images, np.full((1, channels, 12, 12), 102), atol=1)


def test_16_bit_images_are_scaled_and_float_images_refused(tmp_path, odd_one, pixels):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(odd_one.with_suffix(".png"))
    assert (pixels(load(tmp_path).test)[0] == 100).all()
    Image.new("F", (8, 8), 0.5).save(odd_one.with_suffix(".tiff"))
    with pytest.raises(UserError, match=r"odd\.tiff has 32-bit pixels"):
        load(tmp_path)


def test_exif_rotation_is_applied_before_the_centre_is_cut(tmp_path, odd_one, pixels):
    upright = np.random.default_rng(0).integers(0, 256, (12, 8), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(upright)).save(odd_one.with_suffix(".png"), exif=exif)
    np.testing.assert_array_equal(pixels(load(tmp_path).test)[0][0, 0], upright[2:10])


@pytest.mark.parametrize("length", [0, 60])
def test_a_broken_image_is_named(tmp_path, odd_one, length):
    path = odd_one.with_suffix(".png")
    Image.effect_noise((8, 8), 50).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"Cannot read the image .*odd\.png"):
        load(tmp_path)


def test_classes_are_numbered_by_train_and_a_stranger_is_refused(tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "test", 1, classes={"dog days": 200})
    write_classes(tmp_path / "val", 1, classes={unicodedata.normalize("NFD", "café"): 40})
    data = load(tmp_path)
    assert (data.validation.labels.tolist(), data.test.labels.tolist()) == ([0], [1])
    write_classes(tmp_path / "test", 1, classes={"emu": 0})
    with pytest.raises(UserError, match="lacks: 'emu'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["test"], "no train folder"),
        (["train", "val", "valid"], "look like the validation set"),
        (["pets/train", "cars/train"], "looks like a data set"),
        (["pets"], "at least two classes"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, folders, message):
    for name in folders:
        write_classes(tmp_path / name, 1)
    with pytest.raises(UserError, match=message):
        resolve_data(tmp_path)


def test_an_unlabelled_test_folder_and_an_empty_class_are_refused(tmp_path):
    write_classes(tmp_path / "train")
    shutil.copytree(tmp_path / "train" / "café", tmp_path / "test")
    with pytest.raises(UserError, match="test has no class folders"):
        resolve_data(tmp_path)
    (tmp_path / "train" / "emu").mkdir()
    with pytest.raises(UserError, match="emu has no images"):
        resolve_data(tmp_path)


def test_the_memory_limit_counts_stored_pixels_and_not_enlarged_ones(tmp_path, monkeypatch):
    write_classes(tmp_path)
    monkeypatch.setattr(splits, "MAX_BYTES", 10 * 3 * 8 * 8)
    assert load(tmp_path, 224).train.batch([0])[0].shape == (1, 3, 224, 224)
    monkeypatch.setattr(splits, "MAX_BYTES", 10 * 3 * 8 * 8 - 1)
    with pytest.raises(UserError, match="smaller --size"):
        load(tmp_path)
