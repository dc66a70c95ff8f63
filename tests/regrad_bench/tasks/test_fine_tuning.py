import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchvision.transforms.v2.functional import to_pil_image

from regrad_bench.config.grid import load_blocks
from regrad_bench.errors import UserError
from regrad_bench.execution.identity.changes import mixed
from regrad_bench.execution.identity.digests import digests_of
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.models.pretrained import open_checkpoint
from regrad_bench.records import Record, read_records


@pytest.fixture(scope="module")
def folders(tmp_path_factory, pretrained):
    import timm
    from timm.models._hub import save_for_hf

    found = dict(pretrained)
    sizes = {"img_size": 32, "embed_dim": 8, "depth": 1, "num_heads": 2}
    for name, arguments in {"test_resnet": {}, "vit_tiny_patch16_224": sizes}.items():
        model = timm.create_model(name, num_classes=4, **arguments)
        model.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3)}
        found[name] = tmp_path_factory.mktemp("weights") / name
        save_for_hf(model, found[name], model_args=arguments, safe_serialization=True)
    return found


@pytest.mark.parametrize("name", ["test_resnet", "vit_tiny_patch16_224", "vit", "resnet18"])
def test_the_body_is_the_checkpoints_and_the_head_follows_the_seed(folders, name):
    checkpoint, stored = (
        open_checkpoint(str(folders[name])),
        load_file(folders[name] / "model.safetensors"),
    )
    classes = 4 if name.startswith(("test", "vit_")) else 5  # as many as the old head has
    values = {each.numpy().tobytes() for each in stored.values()}

    def new_weights(seed):
        torch.manual_seed(seed)
        weights = checkpoint.build(classes, checkpoint.own_size).parameters()
        return [w for w in weights if w.ndim > 1 and w.detach().numpy().tobytes() not in values]

    (first,), (again,), (other,) = map(new_weights, (0, 0, 1))
    assert len(first) == classes and torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("name", ["test_resnet", "vit"])
def test_preprocessing_is_the_librarys_own_on_an_image_file(folders, name):
    import timm
    import transformers

    ramp = torch.linspace(0, 255, 50).expand(50, -1)
    pixels = torch.stack([ramp, ramp.T, ramp.flip(1)]).byte()
    if name == "vit":
        processor = transformers.AutoImageProcessor.from_pretrained(folders[name])
        wanted = processor(to_pil_image(pixels), return_tensors="pt").pixel_values[0]
    else:
        config = timm.data.resolve_model_data_config(
            timm.create_model(f"local-dir:{folders[name]}")
        )
        wanted = timm.data.create_transform(**config)(to_pil_image(pixels))
    checkpoint = open_checkpoint(str(folders[name]))
    got = checkpoint.preprocess(pixels[None], checkpoint.own_size)[0]
    torch.testing.assert_close(got, wanted, atol=0.02, rtol=0)
    grey = checkpoint.preprocess(torch.full((1, 1, 5, 5), 51, dtype=torch.uint8), 48)
    assert grey.shape == (1, 3, 48, 48)
    assert grey[0, :, 7, 7].tolist() == pytest.approx([0.2, 0, -0.2], abs=1e-6)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit"])
def test_a_transformer_takes_another_size(folders, name):
    model = open_checkpoint(str(folders[name])).build(3, 48)
    assert model(torch.zeros(2, 3, 48, 48)).shape == (2, 3)


def test_the_usual_recipe_suits_the_checkpoint(make_jobs, folders):
    cnn, vit = (make_jobs(model=str(folders[name]))[0].cell for name in ("test_resnet", "vit"))
    assert (cnn.model, cnn.size, cnn.recipe.optimizer) == ("test_resnet", 32, "adamw")
    assert vit.recipe.lr < cnn.recipe.lr < cnn.recipe.head_lr
    assert make_jobs(model=str(folders["vit"]), lr=0.05, size=16)[0].cell.recipe.lr == 0.05


@pytest.mark.parametrize(
    ("given", "epochs"),
    [({"batch": 16}, 12), ({"batch": 2}, 3), ({"per_class": 8}, 60), ({"per_class": 999}, 12)],
)
def test_a_small_set_gets_more_epochs(folders, stripes, given, epochs):
    flags = {"model": str(folders["test_resnet"]), "data": str(stripes), **given}
    assert plan_jobs(load_blocks(None, flags))[0].cell.recipe.epochs == epochs


def test_a_run_learns_names_no_folder_and_notices_new_weights(
    regrad_command, folders, stripes, tmp_path, monkeypatch
):
    monkeypatch.setattr("regrad_bench.report.write_report", lambda _: None)
    folder, out = shutil.copytree(folders["test_resnet"], tmp_path / "mine"), tmp_path / "run"
    line = "bench --measure accuracy --method hooks --seeds 1 --epochs 3 --model"
    assert regrad_command(line, folder, "--data", stripes, "--out", out).exit_code == 0
    curve = read_records(out)[0].accuracy.dense.trainings[0].curve
    assert curve[-1].train_loss < 0.9 * curve[0].train_loss
    assert str(tmp_path) not in (out / "records.jsonl").read_text()
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"bn1.bias": weights["bn1.bias"] + 1}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    said = regrad_command(line, folder, "--data", stripes, "--out", out, "--dry-run").output
    assert "the pretrained mine changed" in said


@pytest.mark.parametrize("name", ["test_resnet", "vit"])
@pytest.mark.parametrize("fault", ["pickle", "pickled shard", "cut short", "no tensor", "config"])
def test_a_bad_checkpoint_is_named_before_anything_runs(make_jobs, folders, tmp_path, name, fault):
    folder = shutil.copytree(folders[name], tmp_path / "mine")
    path = folder / "model.safetensors"
    weights = {key: each.clone() for key, each in load_file(path).items()}
    if fault.startswith("pickle"):
        path.unlink()
        torch.save(weights, folder / "pytorch_model.bin")
        if fault == "pickled shard":
            index = {"weight_map": dict.fromkeys(weights, "pytorch_model.bin"), "metadata": {}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    elif fault == "cut short":
        path.write_bytes(path.read_bytes()[:200])
    elif fault == "no tensor":
        save_file(dict(sorted(weights.items())[:-1]), path)
        if name == "test_resnet":
            save_file({k: v for k, v in weights.items() if k != "bn1.weight"}, path)
    else:
        (folder / "config.json").write_text("[")
    named = r"mine \(config\.json" if fault == "config" else "mine"
    with pytest.raises(UserError, match="pickles" if fault.startswith("pickle") else named):
        make_jobs(model=str(folder))


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """A hub on this machine, with one model. Gives the library's settings."""
    from huggingface_hub import constants

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            known, file = self.path.startswith("/us/net/"), folders["test_resnet"] / name
            body = file.read_bytes() if known and file.exists() else b""
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            headers = {
                "X-Repo-Commit": "a" * 40,
                "ETag": sha1(name.encode()).hexdigest(),
                "Content-Length": len(body),
            }
            for key, value in headers.items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield constants
        server.shutdown()


def test_a_name_is_downloaded_once_and_then_works_offline(hub, make_jobs):
    with pytest.raises(UserError, match="has no such model"):
        make_jobs(model="us/other")
    (online,) = make_jobs(model="us/net")
    hub.HF_HUB_OFFLINE = True
    assert make_jobs(model="us/net") == [online] and online.cell.model == "us/net"
    with pytest.raises(UserError, match=r"cannot be reached.*hf download us/third"):
        make_jobs(model="us/third")


def test_a_missing_folder_is_named(make_jobs):
    with pytest.raises(UserError, match="neither a folder nor"):
        make_jobs(model="./no/such/folder")


def test_timm_is_never_left_to_read_a_pickle_beside_shards(folders, tmp_path):
    folder = shutil.copytree(folders["test_resnet"], tmp_path / "mine")
    weights = load_file((folder / "model.safetensors").rename(folder / "1.safetensors"))
    torch.save(weights, folder / "pytorch_model.bin")
    index = {"weight_map": dict.fromkeys(weights, "1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=r"all its weights in model\.safetensors"):
        open_checkpoint(str(folder))


def test_a_margin_for_cropping_is_no_change_of_the_data(make_jobs, folders, environment, tmp_path):
    for number in range(12):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        pixels = torch.full((3, 48, 48), number, dtype=torch.uint8)
        to_pil_image(pixels).save(tmp_path / str(number % 2) / f"{number}.png")
    jobs = make_jobs(model=["mlp", str(folders["test_resnet"])], data=str(tmp_path), size=32)
    records = [Record(job.cell, "ok", environment, digests=digests_of(job)) for job in jobs]
    assert records[0].digests["data"] != records[1].digests["data"]
    assert mixed(records) == []
