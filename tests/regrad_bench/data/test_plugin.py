import pickle
import random
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, random_split

from regrad_bench.data import cache, data_names, load_data, loading, resolve_data
from regrad_bench.data.on_disk import ImagesOnDisk
from regrad_bench.data.plugin import plugin_source
from regrad_bench.errors import UserError

HWC = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
CHW = torch.from_numpy(HWC).permute(0, 3, 1, 2)
LABELS = [number % 4 for number in range(20)]
PAIRS = list(zip(HWC, LABELS, strict=True))
MINE = """
import torch
from torch.utils.data import TensorDataset

def load():
    return TensorDataset(torch.rand(40, 1, 8, 8), torch.arange(40) % 2)

def broken():
    return {}["root"]
"""


def load(function, size=6):
    return plugin_source("mine.py:load", lambda: function).load(size)


def with_item_7(item):
    return lambda: (PAIRS, [*PAIRS[:7], item])


@pytest.mark.parametrize(
    "dataset",
    [
        PAIRS,
        [(Image.fromarray(image), np.int64(label)) for image, label in PAIRS],
        [{"image": image / 255, "label": np.array([label]), "id": 0} for image, label in PAIRS],
        [[image.transpose(2, 0, 1), float(label)] for image, label in PAIRS],
        TensorDataset(CHW, torch.tensor(LABELS)),
        TensorDataset(torch.from_numpy(HWC), torch.tensor(LABELS)),
        TensorDataset((CHW / 255).half().requires_grad_(), torch.tensor(LABELS)),
    ],
    ids=["arrays", "pil", "dicts", "chw arrays", "tensors", "hwc tensors", "floats"],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_every_form_gives_the_same_bytes(dataset, streamed, set_memory, pixels):
    set_memory(0 if streamed else 2**20)
    data = load(lambda: (dataset, dataset))
    assert (data.channels, data.num_classes) == (3, 4)
    assert isinstance(data.test.images, ImagesOnDisk) == streamed
    images, labels = pixels(data.test)
    np.testing.assert_array_equal(images, CHW)
    assert labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("returned", "sizes"),
    [
        (PAIRS, [16, 2, 2]),
        ((PAIRS, PAIRS[:5]), [18, 2, 5]),
        ([PAIRS, PAIRS[:4], PAIRS[:5]], [20, 4, 5]),
        ({"val": PAIRS[:4], "Train": PAIRS}, [18, 2, 4]),
        ({"test": PAIRS[:5], "train": PAIRS, "validation": PAIRS[:4]}, [20, 4, 5]),
    ],
)
def test_splits_come_alone_in_order_or_by_name(returned, sizes):
    data = load(lambda: returned)
    assert [len(data.train), len(data.validation), len(data.test)] == sizes


def test_a_late_larger_colour_image_loses_nothing(pixels):
    grey = [(np.full((4, 4), 9, np.uint8), 0)] * 50
    assert plugin_source("", lambda: lambda: grey).native_size == 4
    images, _ = pixels(load(lambda: (grey, [*grey, PAIRS[0]])).test)
    assert (images[:-1] == 9).all()
    np.testing.assert_array_equal(images[-1], CHW[0])


def test_a_shape_that_allows_both_orders_follows_its_type(pixels):
    cube = HWC[0, :3, :3]
    images, _ = pixels(load(lambda: (PAIRS, [(cube, 0), (torch.tensor(cube), 0)]), 3).test)
    np.testing.assert_array_equal(images, [cube.transpose(2, 0, 1), cube])


def test_their_randomness_is_the_same_on_every_load_and_ours_is_untouched():
    class Noise:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return torch.rand(1, 6, 6) * random.random() * np.random.rand(), index % 2

    loads = []
    for seed in (1, 2):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        loads.append(load(lambda: random_split(Noise(), [20, 10])).test.batch(range(10)))
        assert random.random() == random.Random(seed).random()
        assert np.random.rand() == np.random.RandomState(seed).rand()
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(*loads, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((torch.linspace(-2, 2, 36).view(6, 6), 0), "from -2 to 2.*Leave Normalize out"),
        ((np.full((6, 6), 1.01), 0), "from 1.01 to 1.01"),
        ((np.full((6, 6), np.nan), 0), "NaN"),
        ((HWC[0].astype(np.int64), 0), "int64, whose range is unknown"),
        ((Image.new("F", (6, 6)), 0), "32-bit pixels"),
        ((np.zeros((6, 6, 4), np.uint8), 0), r"shape \(6, 6, 4\)"),
        ((np.zeros(36, np.uint8), 0), r"shape \(36,\)"),
        (("cat.jpg", 0), "type str as its image"),
        ((HWC[0], "cat"), "label 'cat', not a class number"),
        ((HWC[0], -1), "label -1"),
        ((HWC[0], 0.5), "label 0.5"),
        ((HWC[0], 10**9), "label 1000000000"),
        ((HWC[0], torch.eye(4)[0]), r"shape \(4,\) as its label"),
        ((HWC[0], 0, 7), "3 parts"),
        ({"img": HWC[0], "label": 0}, "needs 'image' and 'label'"),
        (None, "is None, not a pair"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_with_its_cause(item, message):
    with pytest.raises(UserError, match=rf"^Item 7 of mine.py:load \(test\) .*{message}"):
        load(with_item_7(item))


class Faulty(list):
    def __getitem__(self, index):
        return {}["path"] if index == 13 else super().__getitem__(index)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: Faulty(PAIRS), "Item 13 of .* fails: KeyError: 'path'"),
        (lambda: 1 / 0, "mine.py:load fails: ZeroDivisionError"),
        (lambda: sys.exit(2), "fails: SystemExit"),
        (lambda root: PAIRS, "missing 1 required positional argument: 'root'"),
        (lambda: None, "Got None"),
        (lambda: iter(PAIRS), "needs a Dataset with __len__"),
        (lambda: DataLoader(PAIRS), r"Return its \.dataset"),
        (lambda: (CHW, torch.tensor(LABELS)), r"TensorDataset\(images, labels\)"),
        (lambda: (PAIRS, []), r"no images in mine.py:load \(test\)"),
        (lambda: {"train": PAIRS, "tset": PAIRS}, "Did you mean 'test'"),
        (lambda: {"test": PAIRS}, "no train split"),
        (lambda: {"train": PAIRS, "val": PAIRS, "valid": PAIRS}, "validation split twice"),
        (lambda: range(10**12), "the limit is 50,000,000"),
        (with_item_7((HWC[0], 4)), r"\(test\) has the label 4 at index 7, but no training"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_function_is_named_with_its_cause(function, message):
    with pytest.raises(UserError, match=message):
        load(function)


def test_a_cell_names_the_file_without_its_folder(tmp_path, make_workload):
    (tmp_path / "mine.py").write_text(MINE)
    workload = make_workload(data=f"{tmp_path}/mine.py:load")
    assert (workload.cell.data, workload.cell.size) == ("mine.py:load", 8)
    assert workload.model()(workload.first_batch().images).shape == (16, 2)


def test_a_commands_workers_share_one_streamed_copy_which_goes_with_it(
    tmp_path, make_jobs, set_memory, decoded, monkeypatch
):
    (tmp_path / "mine.py").write_text(MINE)
    set_memory(0)
    monkeypatch.setattr(loading, "decode", decode := Mock(wraps=loading.decode))
    monkeypatch.setattr(cache, "atexit", at_exit := Mock())
    for commands in (1, 2):
        cache.command_token.cache_clear()
        for job in make_jobs(data=f"{tmp_path}/mine.py:load", batch=[2, 4]):
            load_data.cache_clear()  # as in a new worker
            assert len(pickle.loads(pickle.dumps(job)).workload().data.train) == 32
        assert (decode.call_count, len(list(decoded.glob("*.pixels")))) == (commands, 1)
    remove, token = at_exit.register.call_args.args
    remove(token)
    assert not list(decoded.glob("*.pixels"))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("mine.py", "Name a class or function"),
        ("mine.py:lod", "Did you mean 'load'"),
        ("mine.py:load:root=x", "takes no settings"),
        ("mine.py:broken", r"KeyError: 'root' \(mine.py, line 9\)"),
    ],
)
def test_a_mistyped_plugin_gets_a_way_forward(tmp_path, typed, message):
    (tmp_path / "mine.py").write_text(MINE)
    with pytest.raises(UserError, match=message):
        resolve_data(f"{tmp_path}/{typed}")


def test_an_installed_set_is_listed_and_replaces_no_built_in_one(tmp_path, monkeypatch):
    (tmp_path / "lab_sets.py").write_text(MINE)
    (info := tmp_path / "lab_sets-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-sets\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[regrad.data]\ncells = lab_sets:load\nmnist = lab_sets:load\nbroken = nowhere:load\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"cells", "broken"} <= set(data_names()) and data_names().count("mnist") == 1
    source = resolve_data("cells")
    assert (source.label, source.native_size, len(source.load(8).train)) == ("cells", 8, 32)
    assert resolve_data("mnist").native_size == 32
    with pytest.raises(UserError, match="Did you mean 'cells'"):
        resolve_data("cels")
    with pytest.raises(UserError, match=r"'broken'.*No module named 'nowhere'"):
        resolve_data("broken")
