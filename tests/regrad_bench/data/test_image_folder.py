import re
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from regrad_bench.data import image_folder, resolve_data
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
        (["training_set", "test_set"], (9, 1, 10)),
        (["festival train", "Festival Val", "festival test"], (10, 10, 10)),
        (["seg_train/seg_train", "seg_test/seg_test"], (9, 1, 10)),
        (["train_set", "eval_set"], (9, 1, 10)),
        (["train_data", "test_set"], (9, 1, 10)),
        (["train_images", "val_imgs"], (9, 1, 10)),
        (["mytrain", "mytest"], (9, 1, 10)),
        (["TrainSet", "DevSet", "FinalTest2"], (10, 10, 10)),
        (["1-trainval", "2-holdout"], (9, 1, 10)),
        (["train/images", "test/images"], (9, 1, 10)),
        (["train", "train_augmented", "val", "eval", "test", "test_hard"], (10, 10, 10)),
        (["train_images"], (8, 1, 1)),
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


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_images_are_scaled_and_float_images_refused(tmp_path, odd_one, pixels, suffix):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(odd_one.with_suffix(suffix))
    assert (pixels(load(tmp_path).test)[0] == 100).all()
    Image.new("F", (8, 8), 0.5).save(odd_one.with_suffix(".tiff"))
    with pytest.raises(UserError, match=r"odd\.tiff \(it has 32-bit pixels"):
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
        (["lernen", "prüfen"], r"\(lernen, prüfen\) could be splits or classes"),
        (["fold1", "fold2", "fold3", "fold4"], "could be splits or classes"),
        (["a/a", "b/b"], "could be splits or classes"),
        (["train", "rest"], "could be splits or classes"),
        (["train_a", "train_b", "test"], "could be splits or classes"),
        (["train_set", "test_a", "test_b"], "look like the test set"),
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


def test_a_class_called_train_is_no_split(tmp_path):
    write_classes(tmp_path, classes={"bus": 0, "train": 100, "truck": 200})
    assert load(tmp_path).num_classes == 3
    (tmp_path / "truck").rename(tmp_path / "test1")
    with pytest.raises(UserError, match="Found no data set"):
        resolve_data(tmp_path)


def test_classes_whose_names_have_a_splits_word_stay_classes(tmp_path):
    write_classes(tmp_path, classes={"night train": 0, "night test": 100})
    assert len(load(tmp_path).train) == 8


def test_nested_folders_and_links_to_images_and_classes_are_read(tmp_path, pixels):
    write_classes(tmp_path / "store", 1, classes={"a": 10, "b": 20, "c": 30, "d": 40})
    folder = tmp_path / "set"
    write_classes(folder / "train", 2, classes=dict.fromkeys(["w", "x", "y", "z"], 0))
    write_classes(folder / "test" / "w", 1, classes={"2024/march.jpg": 50})
    (folder / "test" / "w" / "link.png").symlink_to(tmp_path / "store" / "a" / "0.png")
    (folder / "test" / "x").symlink_to(tmp_path / "store" / "b")
    (folder / "test" / "y").mkdir()
    for name, target in {"one": "c", "two": "d", "again": "c", "c/loop": "."}.items():
        below = tmp_path / "store" if "/" in name else folder / "test" / "y"
        (below / name).symlink_to(tmp_path / "store" / target)
    images, labels = pixels(load(folder).test)
    found = sorted(zip(labels, images.mean((1, 2, 3)), strict=True))
    assert found == [(0, 10), (0, 50), (1, 20), (2, 30), (2, 40)]


def test_images_that_are_left_out_are_told_of_once(tmp_path, caplog):
    for name in ("train", "test", "extra"):
        write_classes(tmp_path / name)
    (tmp_path / "annotations").mkdir()
    (tmp_path / "train" / "café" / "more").symlink_to(tmp_path / "extra" / "café")
    for name in ("loose.png", "café/notes.txt"):
        (tmp_path / "train" / name).touch()
    resolve_data(tmp_path)
    assert len(load(tmp_path).train) == 9
    assert sorted(text.replace(f"{tmp_path}/", "") for text in caplog.messages) == [
        "Left out extra: beside the splits, and not named as one.",
        "Left out train/café/more: a link to a folder, in a class with images of its own.",
        "Left out train/loose.png: in no class folder.",
    ]


def test_files_cut_short_are_all_named_before_the_set_is_loaded(tmp_path, odd_one):
    for suffix in (".jpg", ".png"):
        path = odd_one.with_suffix(suffix)
        Image.effect_noise((64, 64), 50).save(path)
        path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"2 images: .*odd\.jpg .*odd\.png"):
        resolve_data(tmp_path)


def test_a_dangling_link_is_named(tmp_path, odd_one):
    odd_one.with_suffix(".jpg").symlink_to("gone.jpg")
    with pytest.raises(UserError, match=r"odd\.jpg: No such file"):
        resolve_data(tmp_path)


@pytest.mark.parametrize("link", ["val", "train/emu", "train/café/more", "train/café/no suffix"])
def test_a_broken_link_to_a_split_a_class_or_anything_in_one_is_an_error(tmp_path, link):
    write_classes(tmp_path / "train")
    (tmp_path / link).symlink_to("/unmounted/disk")
    with pytest.raises(UserError, match=f"{link}: No such file .* /unmounted/disk"):
        resolve_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.avif", "AVIF"),
        ("a.jp2", "JPEG2000"),
        ("a.tga", "TGA"),
        ("a", "PNG"),
        ("a.jpg?w=640", "JPEG"),
        ("a.jpg.1", "JPEG"),
        ("image.php", "WEBP"),
        ("a.jpg", "PNG"),
    ],
)
def test_an_image_is_known_by_its_content(tmp_path, odd_one, pixels, name, kind):
    Image.new("L", (8, 8), 102).save(odd_one.with_name(name), kind)
    for other, text in {"README": "P1 is a patient", "a.jpg.json": "{}", "a.eps": "%!PS"}.items():
        odd_one.with_name(other).write_text(text)
    images, _ = pixels(load(tmp_path).test)
    assert len(images) == 1
    np.testing.assert_allclose(images, 102, atol=2)


@pytest.mark.parametrize("name", ["a.HEIC", "a.jxl", "a.svg", "a.jpg?w=640"])
def test_a_class_does_not_go_on_without_the_images_that_cannot_be_read(tmp_path, name):
    write_classes(tmp_path)
    (tmp_path / "café" / name).write_text("<not for Pillow>")
    with pytest.raises(UserError, match=f"Cannot read the image .*{re.escape(name)}"):
        resolve_data(tmp_path)


def test_a_raw_file_beside_its_readable_copy_is_passed_over(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "café" / "0.CR3").write_text("raw")
    assert len(load(tmp_path).train) == 8


@pytest.mark.parametrize("run", ["results/latest/2026", "out", "café/runs/1"])
@pytest.mark.parametrize("files", [[".lock"], ["records.jsonl", "report.md", "speedup.png"]])
def test_a_runs_output_is_neither_a_class_nor_in_one(tmp_path, caplog, run, files):
    write_classes(tmp_path)
    (tmp_path / "dog days" / "records.jsonl").write_text("{}")  # the user's own
    (tmp_path / run).mkdir(parents=True)
    for name in files:
        Image.new("RGB", (8, 8)).save(tmp_path / run / name, "PNG")
    data = load(tmp_path)
    assert (data.num_classes, len(data.train), caplog.messages) == (2, 8, [])


@pytest.mark.parametrize(
    "folders",
    [
        ["n01/images", "n02/images"],
        ["cat/persian", "cat/other", "dog/pug", "dog/other"],
        ["toy train/red", "toy train/blue", "bus"],
        ["train", "bus"],
        ["train/strain/day 1", "train/strain/day 2", "train/wild/day 1", "train/wild/day 2"],
    ],
)
def test_classes_with_subfolders_stay_classes(tmp_path, folders):
    write_classes(tmp_path, classes=dict.fromkeys(folders, 0))
    data = load(tmp_path)
    count = len(data.train) + len(data.validation) + len(data.test)
    assert (data.num_classes, count) == (2, 5 * len(folders))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train_images", "test_images"], "train_images looks like a split"),
        (["train/steam", "train/diesel", "bus/city", "bus/coach"], "splits or classes"),
    ],
)
def test_splits_without_classes_in_common_are_refused(tmp_path, folders, message):
    write_classes(tmp_path, classes=dict.fromkeys(folders, 0))
    with pytest.raises(UserError, match=message):
        resolve_data(tmp_path)


def test_bytes_after_the_end_of_a_jpeg_do_no_harm(tmp_path, odd_one, pixels):
    path = odd_one.with_suffix(".jpg")
    Image.new("L", (8, 8), 102).save(path)
    path.write_bytes(path.read_bytes() + b"a phone's motion clip")
    assert (pixels(load(tmp_path).test)[0] == 102).all()


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_gives_its_colours(tmp_path, odd_one, pixels):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.save(odd_one.with_suffix(".png"), transparency=bytes([0, 128]))
    assert pixels(load(tmp_path).test)[0][0, :, 0, 0].tolist() == [10, 20, 30]


def test_threads_keep_images_with_their_labels(tmp_path, monkeypatch, pixels):
    write_classes(tmp_path, 10)
    monkeypatch.setattr(image_folder, "_threads", lambda side: 3)
    images, labels = pixels(load(tmp_path).train)
    np.testing.assert_array_equal(images.mean((1, 2, 3)), np.array([40, 200])[labels])
