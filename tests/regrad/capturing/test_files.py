"""Capture files come back as they were saved, and other files get a clear message."""

import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import regrad

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def contents(c):
    return {name: [vars(record) for record in records] for name, records in c.items()}, c.params


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_a_capture_comes_back_as_it_was(tmp_path, dtype):
    layers = {"z/é": nn.Conv2d(2, 2, 1, dtype=dtype), "unused": nn.Linear(1, 1)}
    model = nn.ModuleDict(layers)
    x = torch.randn(1, 2, 3, 3, dtype=dtype).to(memory_format=torch.channels_last)
    with regrad.capture(model) as c:
        model["z/é"](model["z/é"](x)).abs().sum().backward()
    c.params["alias"] = c.params["z/é.bias"]
    c.save(tmp_path / "c")
    loaded = regrad.load_capture(str(tmp_path / "c"))
    loaded.save(tmp_path / "c")
    assert list(loaded) == list(layers)
    assert_close(contents(loaded), contents(c), rtol=0, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    (tmp_path / "other").touch()
    assert (tmp_path / "c").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_version_1_stays_readable():
    # y = 3 * (3 * x), from one layer "fc" that is called twice on x = 2.
    c = regrad.load_capture(VERSION_1)
    assert [record.grad_output.item() for record in c["fc"]] == [3, 1]
    assert c["fc"][0].grad_inputs == {"input": None}
    assert c["fc"][1].grad_input.item() == 3
    model = nn.ModuleDict({"fc": nn.Linear(1, 1, bias=False)})
    c.assign(model)
    assert model["fc"].weight.grad.item() == 12


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_, path, __):
        Path(path).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    (path := tmp_path / "c").write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        regrad.load_capture(VERSION_1).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        regrad.load_capture(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        regrad.load_capture(VERSION_1).save(tmp_path / "nowhere" / "c")


def with_metadata(**metadata):
    return lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path, metadata or None)


def with_index(index):
    return with_metadata(format="regrad.capture", version="1", index=index)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_text("layer,norm\nfc,1\n"), "not a safetensors file"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:40]), "cut short"),
        (lambda path: path.write_bytes(pickle.dumps({"fc": [1]})), "a pickle"),
        (lambda path: torch.save({"fc": torch.ones(1)}, path), r"torch\.save"),
        (with_metadata(), "of something else"),
        (with_metadata(format="regrad.capture", version="2"), "version 2.*Upgrade"),
        (with_index("{"), "damaged"),
        (with_index('{"layers": [], "params": {}}'), "damaged"),
        (with_index('{"layers": {}, "params": {"w": "gone"}}'), "damaged.*gone"),
    ],
)
def test_another_file_gets_a_message_that_says_what_it_is(tmp_path, write, message):
    write(tmp_path / "given")
    with pytest.raises(ValueError, match=f"given.*{message}"):
        regrad.load_capture(tmp_path / "given")
