import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from regrad_bench.core import atomic_write
from regrad_bench.data import DataSource, cache, image_folder, resolve_data, streams
from regrad_bench.data.loading import MEMORY_VARIABLE
from regrad_bench.data.on_disk import ImagesOnDisk
from regrad_bench.data.splits import Examples
from regrad_bench.data.streams import Stream
from regrad_bench.errors import UserError
from regrad_bench.measure.training import fit

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(IMAGES):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    return tmp_path


@pytest.fixture
def decodings(monkeypatch):
    """The paths that have been decoded."""
    paths, decode = [], image_folder.decode_image
    monkeypatch.setattr(
        image_folder,
        "decode_image",
        lambda path, **shape: paths.append(path) or decode(path, **shape),
    )
    return paths


@pytest.fixture(params=["unnamed", "draft"])
def either_file_system(request, monkeypatch):
    if request.param == "draft":
        monkeypatch.setattr(atomic_write, "_open_unnamed", lambda folder: None)


def load(folder, size=8):
    return resolve_data(folder).load(size)


def stored(decoded):
    return [path for path in decoded.iterdir() if path.suffix != ".lock"]


def assert_same(streamed, held):
    assert (streamed.channels, streamed.num_classes) == (held.channels, held.num_classes)
    for name in ("train", "validation", "test"):
        ours, theirs = getattr(streamed, name), getattr(held, name)
        assert isinstance(ours.images, ImagesOnDisk) and torch.is_tensor(theirs.images)
        indices = [*torch.randperm(len(theirs)).tolist(), 0, -1]
        torch.testing.assert_close(
            (ours.batch(indices), ours.mean, ours.std),
            (theirs.batch(indices), theirs.mean, theirs.std),
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("size", [5, 8, 12])
@pytest.mark.parametrize("kind", ["folder", "stripes"])
def test_streamed_and_cached_sets_equal_the_one_in_memory(
    request, monkeypatch, set_memory, kind, size
):
    path = request.getfixturevalue(kind)
    held = load(path, size)
    set_memory(0)
    monkeypatch.setattr(streams, "MAX_CHUNK_IMAGES", 7)
    assert_same(load(path, size), held)
    assert_same(load(path, size), held)


def test_streamed_images_are_the_files_own(folder, set_memory, pixels):
    set_memory(0)
    data = load(folder)
    found = {
        (image.transpose(1, 2, 0).astype(np.uint8).tobytes(), label)
        for split in (data.train, data.validation, data.test)
        for image, label in zip(*pixels(split), strict=True)
    }
    assert found == {(image.tobytes(), number % 2) for number, image in enumerate(IMAGES)}


def test_a_training_ends_the_same(make_workload, set_memory):
    def train():
        workload = make_workload(augment=True)
        model, order = workload.model(), torch.Generator().manual_seed(0)
        return fit(workload, model, workload.optimizer(model), order, 1, "dense")

    held = train()
    set_memory(0)
    assert train() == held


def test_the_threshold_counts_stored_pixels_and_not_enlarged_ones(folder, set_memory, decoded):
    set_memory(IMAGES.nbytes)
    assert torch.is_tensor(load(folder, 224).train.images)
    assert not decoded.exists()
    set_memory(IMAGES.nbytes - 1)
    assert isinstance(load(folder, 224).train.images, ImagesOnDisk)
    set_memory(IMAGES.nbytes)
    assert torch.is_tensor(load(folder, 224).train.images)


def test_a_threshold_that_is_no_number_is_named(folder, monkeypatch):
    monkeypatch.setenv(MEMORY_VARIABLE, "8GB")
    with pytest.raises(UserError, match=f"{MEMORY_VARIABLE} must be a number"):
        load(folder)


def test_an_idx_file_is_never_held_whole(tmp_path, set_memory, monkeypatch):
    count, side = 400, 100
    for kind, shape in {"images": (count, side, side), "labels": (count,)}.items():
        header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
        path = tmp_path / f"train-{kind}-idx{len(shape)}-ubyte"
        path.write_bytes(header + bytes(int(np.prod(shape))))
    set_memory(0)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 10 * side**2)
    load(tmp_path, side - 1)  # so that first imports do not count
    tracemalloc.start()
    try:
        load(tmp_path, side)
        assert tracemalloc.get_traced_memory()[1] < count * side**2 / 4
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("either_file_system")
def test_a_set_is_decoded_once_until_it_changes(
    folder, set_memory, decodings, decoded, monkeypatch
):
    set_memory(0)
    before = load(folder)
    batch = before.train.batch(range(16))
    monkeypatch.chdir(folder)
    load(".")
    assert len(decodings) == 20
    Image.new("RGB", (8, 8)).save(folder / "a" / "0.png")
    after = load(folder)
    assert (len(decodings), len(stored(decoded))) == (40, 1)
    torch.testing.assert_close(before.train.batch(range(16)), batch)  # a running cell goes on
    set_memory(2**20)
    assert_same(after, load(folder))


def test_an_image_moved_to_another_class_is_noticed(folder, set_memory):
    set_memory(0)
    load(folder)
    (folder / "a").rename(folder / "c")
    streamed = load(folder)
    set_memory(2**20)
    assert_same(streamed, load(folder))


def test_cells_that_start_together_decode_once(folder, set_memory, decodings, monkeypatch):
    set_memory(0)
    source, both, lock = resolve_data(folder), threading.Barrier(2, timeout=60), cache.FileLock
    monkeypatch.setattr(cache, "FileLock", lambda path: (both.wait(), lock(path))[1])
    with ThreadPoolExecutor(2) as pool:
        assert [len(data.train) for data in pool.map(source.load, [8, 8])] == [16, 16]
    assert len(decodings) == 20


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_damaged_entry_is_made_again(folder, set_memory, decoded, kept):
    held = load(folder)
    set_memory(0)
    load(folder)
    (entry,) = stored(decoded)
    entry.write_bytes(entry.read_bytes()[:kept])
    assert_same(load(folder), held)


def test_entries_that_nobody_uses_are_removed(folder, set_memory, decoded):
    set_memory(0)
    for size in (4, 5):
        load(folder, size)
    (decoded / "other-set-8.draft").touch()
    for path in stored(decoded):
        os.utime(path, (0, 0))
    for size in (5, 6):
        load(folder, size)
    assert sorted(path.name[-8:] for path in stored(decoded)) == ["5.pixels", "6.pixels"]


def test_too_little_disk_is_refused_before_decoding(folder, set_memory, decodings, monkeypatch):
    set_memory(0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=IMAGES.nbytes - 1))
    with pytest.raises(UserError, match=r"GiB free.*XDG_CACHE_HOME"):
        load(folder)
    assert not decodings


@pytest.mark.usefixtures("either_file_system")
def test_a_disk_that_fills_up_keeps_nothing(folder, set_memory, decoded):
    set_memory(0)
    source, limits = resolve_data(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=f"Cannot keep .*{os.strerror(errno.EFBIG)}"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (IMAGES.nbytes // 2, limits[1]))
            source.load(8)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not stored(decoded)


def test_a_killed_writer_leaves_nothing(tmp_path):
    if (probe := atomic_write._open_unnamed(tmp_path)) is None:
        pytest.skip("this file system has no unnamed files")
    probe.close()
    script = f"""
import os, pathlib, runpy
with runpy.run_path({atomic_write.__file__!r})["atomic_write"](pathlib.Path("a")) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    writer = subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert writer.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_a_set_without_files_leaves_nothing(set_memory, decoded):
    set_memory(0)
    examples = Examples(IMAGES.transpose(0, 3, 1, 2), np.arange(20) % 2)
    data = DataSource("made-up", 8, lambda size: {"train": examples}).load(8)
    assert (data.train.batch([0])[0].shape, stored(decoded)) == ((1, 3, 8, 8), [])


def test_too_many_images_are_refused_unread():
    endless = Stream("endless", 10**12, (1, 8, 8), [])
    with pytest.raises(UserError, match="the limit is 50,000,000"):
        DataSource("endless", 8, lambda size: {"train": endless}).load(8)
